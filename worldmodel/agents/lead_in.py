"""Starts for rollouts where the present policy goes, which replay may not hold yet (Kubo et al., 2025, DHMBPO)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.maths.pytrees import State, indexed
from worldmodel.models.rollouts import TRUSTED, ImaginedStep
from worldmodel.planners.contract import Imagination
from worldmodel.replay.samplers import as_rows


def led_in(world: Imagination, starts: State, steps: int, key: Array) -> State:
    """The starts [B, ...], with about half of them replaced by all the states of a few imagined paths.

    A path has `steps` steps, or B / 2 if that is fewer. It goes back to its real start where its episode ends, and,
    by chance, where the model is not trusted.
    """
    half = len(jax.tree.leaves(starts)[0]) // 2
    if not (steps := min(steps, half)):
        return starts
    origins = indexed(starts, np.s_[: half // steps])

    def advance(state: State, keys: Array) -> tuple[State, State]:
        action = world.model.task.actions.switched(world.policy(keys[0], world.model.features(state)))
        step = ImaginedStep(*world.model.imagine_step(world.params["model"], world.model_hyper, state, action, keys[1]))
        goes_on = jax.random.bernoulli(keys[2], step.continuation * (step.extras or {}).get(TRUSTED, 1))
        state = select(goes_on, step.state, origins)
        return state, state

    _, paths = jax.lax.scan(advance, origins, jax.random.split(key, (steps, 3)))
    real = indexed(starts, np.s_[half // steps * steps :])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), as_rows(paths), real)

"""How any model is rolled out."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import Params, PyTree, State, without_last
from worldmodel.models.rollouts import Drawn, ImaginedStep, Rollout, Scenario

if TYPE_CHECKING:
    from worldmodel.models.contract import ImaginingModel


def unroll(
    model: "ImaginingModel",
    params: Params,
    imagine_step: Callable[[State, Array, Array], ImaginedStep] | None,
    starts: State,
    choose: Callable[..., Array | Drawn],
    horizon: int,
    key: Array,
    scenario: Scenario,
) -> Rollout:
    """With an `imagine_step(state, action, key)`, only the features are kept, so the state may be large.

    Otherwise the states are kept, so that `outcomes` runs once on all H × B rows, which is faster.
    """

    def advance(state: State, inputs: tuple[Array, Array, Array | None]) -> tuple[State, PyTree]:
        step, keys, given = inputs
        chosen = choose(step, keys[0], model.features(state))
        drawn = chosen if isinstance(chosen, Drawn) else Drawn(chosen)
        taken = model.task.actions.switched(drawn.actions)
        if not imagine_step:
            next_state = model.step(params, state, taken, keys[1])
            next_state = next_state if given is None else model.with_given(params, next_state, given)
            return next_state, (drawn, next_state, ())
        imagined = ImaginedStep(*imagine_step(state, taken, keys[1]))
        if given is not None:
            imagined = _corrected(model, params, state, taken, imagined, given)
        return imagined.state, (drawn, model.features(imagined.state), imagined[1:])

    inputs = jnp.arange(horizon), jax.random.split(key, (horizon, 2)), scenario.given
    _, ((actions, log_probabilities), kept, outcome) = jax.lax.scan(advance, starts, inputs)
    taken = model.task.actions.switched(actions)
    if imagine_step:
        rollout = Rollout(_prepended(model.features(starts), kept), actions, *outcome)
    else:
        states = _prepended(starts, kept)
        rollout = Rollout(model.features(states), actions, *model.outcomes(params, without_last(states), taken, kept))
    rollout = rollout._replace(log_probabilities=log_probabilities)
    if not (scenario.reward or scenario.penalty):
        return rollout
    obs = model.decode(params, rollout.features)
    rewards = scenario.reward(obs[:-1], taken, obs[1:]) if scenario.reward else rollout.rewards
    return rollout._replace(rewards=rewards - scenario.penalty(obs[1:]) if scenario.penalty else rewards)


def _corrected(
    model: "ImaginingModel", params: Params, state: State, action: Array, step: ImaginedStep, given: Array
) -> ImaginedStep:
    """The step, had it led to the `given` entries. Any bonus stays as it was."""
    known = model.with_given(params, step.state, given)
    guessed_reward, _ = model.outcomes(params, state, action, step.state)
    reward, continuation = model.outcomes(params, state, action, known)
    return ImaginedStep(known, reward + (step.reward - guessed_reward), continuation, step.extras)


def _prepended(first: PyTree, rest: PyTree) -> PyTree:
    return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), first, rest)

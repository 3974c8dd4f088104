"""`load_policy`."""

from collections.abc import Iterable, Mapping
from typing import Any

from worldmodel.agents.dpc import DPC
from worldmodel.results.fitted import read_fitted
from worldmodel.trained.overrides import Use
from worldmodel.trained.stored import PathLike, StoredRun, require_finite, require_policy


def load_policy(
    path: PathLike,
    run: int = 0,
    *,
    env: Any = None,
    at: int | None = None,
    member: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
) -> Any:
    """The policy of one stored run, as a function from observations to actions.

    One that was learned in a table's fitted model has the method `assess`. If it had inputs, a cost or limits, it is
    called as `load_controller`'s controller is.

    Args:
        path: A run folder.
        run: The run's id, counted from 0.
        env: The environment again, if the run was given it as a Python object.
        at: Take the snapshot that `eval.keep_params` made at this many steps, not the last parameters.
        member: Which of a population. By default, the one with the best last score.
        overrides: Options to change, by dotted path. One that would not change how it acts is refused.
        plug_ins: The classes and the cost again, if the run was given them as Python objects.
        trust_code: Whether to import the modules that the stored config names.
    """
    changes = dict(overrides or {}) | ({} if env is None else {"env.name": env})
    use = Use("a stored policy", explores=(False, True))
    stored = StoredRun(path, changes, trust_code, at, plug_ins, use)
    policy: Any = stored.policy(run, member)
    require_policy(policy.setup, path)
    require_finite(policy, run)
    if not isinstance(agent := policy.setup.agent, DPC):
        return policy

    from worldmodel.trained.control.calls import PlantCalls  # pandas and matplotlib are slow to import
    from worldmodel.trained.control.policies import control_of, speaks_by_name

    fitted = stored.begun_from and read_fitted(stored.begun_from)
    calls = PlantCalls(control_of(agent, policy.params, stored.trust), fitted["step"] if fitted else None)
    policy.assess = calls.assess
    return calls if speaks_by_name(agent) else policy

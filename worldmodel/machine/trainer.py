"""`Trainer`: `act`, `observe` and `learn` for a user's own loop."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from environments.contract import as_space
from environments.spaces.spaces import Spaces
from worldmodel.config import trees
from worldmodel.config.loading.reading import plain
from worldmodel.config.loading.sources import ConfigLike
from worldmodel.config.options.plug_ins import ANY_CODE, stored_name
from worldmodel.datasets.journal import Entry, Journal
from worldmodel.errors import InputError, as_input_errors, brief
from worldmodel.experiment.observers import OnEval
from worldmodel.machine.acting import Actor, Reading
from worldmodel.machine.configs import Asked, options_of
from worldmodel.machine.learning import Learning
from worldmodel.machine.opening import opening
from worldmodel.machine.speaking import flag, speaker_for
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Results


class _Step(NamedTuple):
    """One whose action has been returned, and whose outcome has yet to be observed."""

    reading: Reading
    action: np.ndarray


class Trainer:
    """Learns on one real machine, from your own loop. Call `act` and `observe` in turn, and then `close`.

    All is compiled when it is made. If the folder has a run, that goes on, and arguments that are left out stay.

    Args:
        path: The run folder.
        observation_space: Gymnasium's or ours. A run to start from, or to go on with, has its own.
        action_space: Likewise.
        steps: How many you plan to take, which sets the warm-up and the size of replay. You may take more.
        config: Any agent's options, as a dict, a path or a preset's name. The default is `auto`.
        overrides: Options to change, by dotted path.
        seed: In place of the config's.
        background: Learn in another thread, so that neither `act` nor `observe` waits for it.
        start_from: A run that `fit` or `train` made.
        dataset: A log to learn from too: its path, a DataFrame, or a config's `dataset`.
        fallback: Your present controller, which is called as `act` is, at every step. It acts during the warm-up,
            and wherever the model finds no safe action.
        limits: `(low, high)` of observations by name or position, and of actions by name. None is no limit.
        max_change: The largest step of an action, by name or position.
        cost: From a table's fitted model, `cost(now, after)` in place of rewards, as `load_controller` takes it.
        levels: There, as `load_controller` takes them.
        preview: There, how many coming rows of the inputs the policy sees. By default, 32.
        on_eval: Called as `on_eval(steps, metrics, policy)` with each new row of the results.
        trust_code: Import any `module:name` that a stored run names.
        progress: Whether to show it.

    Attributes:
        steps: How many have been observed, over all starts.
        config: Every option, as it was chosen.
        replaced: Whether the last action took the place of one that the model expected to break a limit.

    Example:
        with worldmodel.Trainer("runs/rig", observation_space, action_space, steps=5000) as trainer:
            obs = rig.read()
            while trainer.steps < 5000:
                obs, reward = rig.step(trainer.act(obs))
                trainer.observe(obs, reward)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Any = None,
        action_space: Any = None,
        *,
        steps: int | None = None,
        config: ConfigLike | None = None,
        overrides: Mapping[str, Any] | None = None,
        seed: int | None = None,
        background: bool | None = None,
        start_from: str | os.PathLike[str] | None = None,
        dataset: Any = None,
        fallback: Callable[..., Any] | None = None,
        limits: Mapping[Any, Any] | None = None,
        max_change: Mapping[Any, float] | None = None,
        cost: Callable[..., Any] | None = None,
        levels: Mapping[str, Any] | None = None,
        preview: int | None = None,
        on_eval: OnEval | None = None,
        trust_code: bool = False,
        progress: bool = False,
    ) -> None:
        named = {"steps": steps, "seed": seed, "machine.background": background}
        named |= {"dataset" if isinstance(dataset, Mapping) else "dataset.path": dataset}
        options = options_of(config, {**(overrides or {}), **_given(named)})
        if (fallback := trees.get(options, "machine.fallback") if fallback is None else fallback) is not None:
            options = trees.merge(options, {"machine": {"fallback": stored_name(fallback)}})
        problem = _given(
            {"limits": limits, "max_change": max_change, "cost": cost, "levels": levels, "preview": preview}
        )
        spaces = _spaces(observation_space, action_space)
        asked = Asked(
            options, plain(problem), spaces, None if start_from is None else os.fspath(start_from), trust_code
        )

        folder = RunFolder(RunFolder(path).path.absolute())  # the working directory may change while it is open
        folder.check_writable()
        with contextlib.ExitStack() as stack:
            stack.enter_context(folder.locked())
            with opening(folder, asked) as (experiment, record):
                loop: Any = experiment.groups[0].loop
                self.config, machine = loop.setup.config, loop.setup.config.machine
                self._speaker = speaker_for(loop.setup, spaces)
                self._fallback = _loaded(machine.fallback if fallback is None else fallback)
                self._learning = Learning(experiment, folder, record, on_eval, progress)
                self._actor = Actor(loop, self._learning.device, self._speaker.blank(), self._learning.policy)
            self._journal = stack.enter_context(contextlib.closing(Journal(folder.steps, writes=True)))
            stack.callback(self._learning.close)
            self.steps, self.replaced = len(self._journal), False
            self._pending: _Step | None = None
            self._is_first, self._last = True, self._last_applied()
            self._learning.begin(self.steps, machine.background)
            self._closing = weakref.finalize(self, stack.pop_all().close)
        atexit.register(self._closing)  # before JAX's own handler, after which nothing can be saved

    def act(self, obs: Any, ahead: Any = None, *, action_mask: Any = None) -> Any:
        """The action to take now. If this raises, nothing has changed.

        Args:
            obs: The present observation; for a fitted plant, its readings and inputs by name.
            ahead: For a fitted plant, the inputs' coming rows, from the next on.
            action_mask: With `machine.masks`, the legal actions.
        """
        self._check_turn("act", self._pending is None, "observe the last action's outcome first, or call reset()")
        reading, backup = self._speaker.reading("act", obs, ahead, action_mask), None
        if self._fallback:
            given = self._fallback(obs, *[ahead] * (ahead is not None), **_given({"action_mask": action_mask}))
            backup = self._speaker.numbers("the fallback's action", given, reading)
        policy = self._learning.policy
        numbers, self.replaced = self._actor.act(reading, policy, self.steps, self._is_first, self._last, backup)
        action = self._speaker.spoken(numbers)
        self._pending = _Step(reading, self._speaker.numbers("the action", action, reading))
        return action

    def observe(
        self,
        obs: Any,
        reward: Any = None,
        terminated: Any = False,
        truncated: Any = False,
        *,
        action: Any = None,
        action_mask: Any = None,
    ) -> None:
        """Say what followed the last action. It is on the disk when this returns. After an `InputError`, call it again.

        Args:
            obs: The next observation, from before any reset.
            reward: The step's. A plant with a `cost` needs none.
            terminated: Whether the episode has come to an end of its own, after which nothing is earned.
            truncated: Whether it is cut off here, as by a time limit.
            action: What was really applied, if not what `act` returned.
            action_mask: With `machine.masks`, the legal actions at the next observation.
        """
        self._check_turn("observe", self._pending is not None, "call act first")
        assert self._pending
        (before, applied), after = self._pending, self._speaker.reading("observe", obs, None, action_mask)
        if action is not None:
            applied = self._speaker.numbers("action", action, before, applied)
        applied, reward = self._speaker.outcome(before, applied, after, reward)
        ends = flag("terminated", terminated), flag("truncated", truncated)
        step = before.obs, applied, reward, after.obs, *ends

        self._journal.write(self.steps, Entry(self._is_first, *step, before.mask, after.mask, before.inputs[0]))
        self._is_first, self._last = any(ends), None if any(ends) else applied
        self.steps, self._pending = self.steps + 1, None
        self._learning.notify(self.steps)

    def reset(self) -> None:
        """Cut the episode off after its last observed step, as after a pause or a lost reading. `act` comes next."""
        if self._pending:
            self._last = self._pending.action
        self._pending, self._is_first = None, True

    def close(self) -> Results:
        """Save the run, and give its results. Leaving a `with` block does this too, as does the program's end."""
        atexit.unregister(self._closing)
        self._closing()
        return self._learning.record.results()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _check_turn(self, call: str, is_its_turn: bool, remedy: str) -> None:
        if not self._closing.alive:
            raise InputError(f"{call}: this Trainer is closed; make another on the same folder to go on")
        if not is_its_turn:
            raise InputError(f"{call} was called out of turn; {remedy}")

    def _last_applied(self) -> np.ndarray | None:
        """A machine that was never reset is still where it was left, so `max_change` holds across a restart."""
        if not self.steps:
            return None
        last = self._journal.read(self.steps - 1, self.steps)
        return None if last.terminated[0] or last.truncated[0] else last.action[0]


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _spaces(observation_space: Any, action_space: Any) -> Spaces | None:
    if (observation_space is None) != (action_space is None):
        raise InputError("give both observation_space and action_space, or neither")
    with as_input_errors():
        return None if action_space is None else Spaces.of(as_space(observation_space), as_space(action_space))


def _loaded(fallback: Any) -> Callable[..., Any] | None:
    with as_input_errors("fallback: "):
        function = ANY_CODE.load(fallback)
    if fallback is not None and not callable(function):
        raise InputError(f"fallback: must be a function of the observation, not {brief(fallback)}")
    return function

"""Why a run failed, as far as its metrics show: what happened, and what to try. A healthy run gives nothing."""

import json
from collections.abc import Iterable

import numpy as np

from worldmodel.config import trees
from worldmodel.config.trees import Tree
from worldmodel.results.record import Results, run_options

LATE = 3  # evaluations that stand for a run's end
FEWEST_UPDATES = 100  # before which no model is expected to know anything
MOST_NAMED = 8
LEAST_RISE = 0.1  # of the rise of a set-up's median run


class _Run:
    def __init__(self, results: Results, run_id: int) -> None:
        self.options: Tree = run_options(results["config"], results["runs"][run_id])
        self._metrics = {name: values[:, run_id] for name, values in results["metrics"].items() if values.ndim == 2}
        self.model = trees.get(self.options, "agent.model.kind")
        self.losses = [name for name in self._metrics if name.endswith("_loss")]
        self.rewards = np.concatenate([self.curve("replay_lowest_reward"), self.curve("replay_highest_reward")])
        self.largest_reward = float(np.abs(self.rewards).max()) if len(self.rewards) else np.nan
        self.has_learned = self.curve("updates").max(initial=0) >= FEWEST_UPDATES

    def noise(self, evaluations: slice = np.s_[:]) -> float:
        """The standard error of one of these evaluations."""
        if len(spreads := self.curve("return_std")) and not len(self.curve("final_distance")):
            return spreads[evaluations].mean() / np.sqrt(self.number("eval.episodes", default=1))
        # The score is no mean of returns. Second differences are blind to a steady rise, and 1.65 times the noise.
        return float(np.median(np.abs(np.diff(self.curve("score"), 2)))) / 1.65

    def curve(self, *names: str) -> np.ndarray:
        """The finite values of the first of these metrics that has any."""
        curves = (self._metrics[name][np.isfinite(self._metrics[name])] for name in names if name in self._metrics)
        return next((curve.astype(float) for curve in curves if len(curve)), np.zeros(0))

    def late(self, name: str) -> float:
        return float(curve[-LATE:].mean()) if len(curve := self.curve(name)) else np.nan

    def number(self, *paths: str, default: float = np.nan) -> float:
        return next((x for path in paths if type(x := trees.get(self.options, path)) in (int, float)), default)


def findings(results: Results) -> list[str]:
    """A line for each fault of each set-up, which names the runs that have it and gives the first one's figures."""
    set_ups: dict[str, dict[int, _Run]] = {}
    for run_id, description in enumerate(results["runs"]):
        swept = [f"{key}={json.dumps(value, default=str)}" for key, value in description["sweep"].items()]
        set_up = ", ".join(filter(None, [description["variant"], *swept]))
        set_ups.setdefault(set_up, {})[run_id] = _Run(results, run_id)

    found: dict[tuple[str, str], tuple[list[int], str]] = {}
    for set_up, runs in set_ups.items():
        usual = _usual_scores(runs.values())
        for run_id, run in runs.items():
            messages = {check.__name__: message for check in _CHECKS if (message := check(run))}
            if not messages and (message := _no_rise(run, usual)):  # any other finding says more
                messages["no rise"] = message
            for name, message in messages.items():
                found.setdefault((set_up, name), ([], message))[0].append(run_id)
    return [_sentence(set_up, run_ids, message) for (set_up, _), (run_ids, message) in found.items()]


def _sentence(set_up: str, run_ids: list[int], message: str) -> str:
    named = ("Runs " if len(run_ids) > 1 else "Run ") + ", ".join(map(str, run_ids[:MOST_NAMED]))
    if len(run_ids) > MOST_NAMED:
        named += f" and {len(run_ids) - MOST_NAMED} more"
    return f"{named} ({set_up}): {message}" if set_up else f"{named}: {message}"


def _explosion(run: _Run) -> str | None:
    advice = "Lower the step sizes."
    if not trees.get(run.options, "agent.learner.normalize_data"):
        advice += " If observations or rewards are large, use the auto agent, which scales them."
    values, gamma = np.abs(run.curve("q_mean", "value_mean")), run.number("agent.learner.gamma", "agent.gamma")
    if len(values) and gamma < 1:
        reward = run.largest_reward * abs(run.number("agent.reward_scale", default=1))
        reward += abs(run.number("agent.reward_shift", default=0))
        # Untrained networks and entropy bonuses give values of about 1, however small the rewards are.
        bound = max(reward, 1) / (1 - gamma) if np.isfinite(reward) else np.nan
        if values[-1] > 10 * bound or values.max() > 1000 * bound:
            return f"the values exploded, to {values.max():.3g}, where no return can exceed {bound:.3g}. {advice}"
        # It may have been vast from the first evaluation on, so this is not measured against its start.
        if len(errors := np.sqrt(np.abs(run.curve("q_loss", "critic_loss")))) and errors[-1] > 10 * bound:
            return f"the values' errors exploded, to {errors[-1]:.3g}, where no return can exceed {bound:.3g}. {advice}"
    for name in run.losses:
        sizes = np.abs(run.curve(name))
        # Against its start, not its lowest: a loss is near 0 until the first reward has been seen.
        if len(sizes) > 1 and sizes[-1] > 1e6 * max(sizes[0], 1, np.nan_to_num(run.largest_reward) ** 2):
            return f"{name} exploded, from {sizes[0]:.3g} to {sizes[-1]:.3g}. {advice}"
    return None


def _collapse(run: _Run) -> str | None:
    """It lost over half of what it had gained, and more than the evaluations' noise explains."""
    scores = run.curve("score")
    if len(scores) <= 2 * LATE:
        return None
    means = np.convolve(scores, np.ones(LATE) / LATE, "valid")
    best, start = means.max(), scores[: means.argmax() + 1].min()
    noise = run.noise()
    if best - means[-1] > max((best - start) / 2, 4 * noise) and best - start > 4 * noise:
        return (
            f"the score collapsed, from {best:.4g} at its best to {means[-1]:.4g} at the end. "
            "Lower the learner's step size, or train for fewer steps; eval.keep_params stores the best policy too."
        )
    return None


def _usual_scores(runs: Iterable[_Run]) -> tuple[float, float]:
    """The medians of the runs' first and late scores."""
    ends = [(scores[0], run.late("score")) for run in runs if len(scores := run.curve("score"))]
    first, late = np.median(ends, axis=0) if ends else (np.nan, np.nan)
    return first, late


def _no_rise(run: _Run, usual: tuple[float, float]) -> str | None:
    """It gained no more than the evaluations' noise explains, or next to nothing of what the other runs did."""
    scores, (usual_start, usual_end) = run.curve("score"), usual
    if len(scores) <= 2 * LATE or not run.has_learned or _starts_able(run):
        return None
    start, end = min(scores[0], usual_start), run.late("score")  # an untrained policy may be good by luck
    noise = np.hypot(run.noise(np.s_[:1]), run.noise(np.s_[-LATE:]) / np.sqrt(LATE))
    least_rise = max(3 * noise, LEAST_RISE * (usual_end - start))
    if end - start > least_rise:
        return None
    what = f"the score never rose clearly above its start: it began at {scores[0]:.4g}, and ended at {end:.4g}"
    if usual_end - start > least_rise:
        return f"{what}, where the median run ended at {usual_end:.4g}. Use another run's policy, or train for longer."
    return f"{what}. Train for longer, or evaluate more episodes.{_advice_on_memory(run)}"


def _advice_on_memory(run: _Run) -> str:
    if run.model == "rssm" or trees.get(run.options, "agent.model.memory") is not None:
        return ""
    return " If the observation hides part of the state, use the auto agent with agent.memory."


def _starts_able(run: _Run) -> bool:
    """Loaded parameters, or a search in the true simulator, may have nothing left to learn."""
    searches = run.model == "perfect" and trees.get(run.options, "agent.planner") is not None
    return searches or trees.get(run.options, "init_from") is not None


def _no_reward(run: _Run) -> str | None:
    seen = run.rewards
    means = run.curve("train_reward")  # of rows that replay may have dropped between two evaluations
    if trees.get(run.options, "agent.kind") == "model_only":
        return None
    if not len(seen) or np.ptp(seen) > 0 or not np.allclose(means, seen[0], rtol=1e-4, atol=0):
        return None
    if seen[0] and run.curve("replay_terminations").any():  # then the episodes' lengths are the signal
        return None
    what = f"every step paid {seen[0]:g} and no episode terminated" if seen[0] else "no reward was ever seen"
    return (
        f"{what}, so there was nothing to learn from. Explore further, with more steps, loop.bursts, or a larger "
        "loop.random_steps and loop.random_hold; or reward progress towards the goal."
    )


def _poor_model(run: _Run) -> str | None:
    pairs = [(run.late(f"{span}_obs_error"), run.late(f"{span}_repeat_error")) for span in ("open_loop", "one_step")]
    if run.has_learned and all(error >= repeat > 0 for error, repeat in pairs):
        advice = "Give it more steps, a larger network, or another step size."
        model = trees.get(run.options, "agent.model") or {}
        is_in_range = model.get("encoder") == "image" or model.get("obs_loss") == "bernoulli"
        if model.get("normalize_data") is False and not is_in_range:
            advice = "Set agent.model.normalize_data, or use the auto agent."
        if run.model != "grid":
            advice += _advice_on_memory(run)
        return (
            f"the model predicts no better than repeating the last observation (a squared error of {pairs[0][0]:.3g}, "
            f"against {pairs[0][1]:.3g}). {advice}"
        )
    return None


def _wishful_policy(run: _Run) -> str | None:
    imagined, real = run.late("policy_reward_imagined"), run.late("policy_reward_real")
    if run.has_learned and imagined - real > 0.25 * run.largest_reward > 0:
        by_model = {"ensemble": "raise agent.model.penalty", "grid": "raise agent.model_updates"}
        advice = by_model.get(run.model, "use the ensemble model")
        return (
            f"the policy earns far more in imagination than in reality ({imagined:.3g} a step, against {real:.3g}), "
            f"so it exploits the model's errors. Shorten agent.horizon, or {advice}."
        )
    return None


def _not_a_grid(run: _Run) -> str | None:
    if (shares := run.curve("not_binary")).any():
        return (
            f"{shares.mean():.1%} of the observations held numbers other than 0 and 1, which the grid model rounds. "
            "If they matter, set agent.model.kind to ensemble."
        )
    return None


_CHECKS = (_explosion, _collapse, _no_reward, _poor_model, _wishful_policy, _not_a_grid)

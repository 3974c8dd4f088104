"""Soft actor-critic (Haarnoja et al., 2018) with no model: the `sac` learner on real rows, as its authors have it."""

from jax import Array

from environments.task import Task
from worldmodel.agents.continuous import ContinuousAgent
from worldmodel.agents.contract import AgentState
from worldmodel.config.options.learners import SACLearnerOptions
from worldmodel.config.options.model_free import SACOptions
from worldmodel.learners import sac
from worldmodel.learners.contract import Experience
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.models.contract import TimeStep
from worldmodel.models.rollouts import Rollout
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.actor_and_critics import Critics, SquashedActor
from worldmodel.networks.images import images_of
from worldmodel.replay.goals import uniform_or_hindsight
from worldmodel.replay.ring import Transition, blank_rows
from worldmodel.replay.samplers import as_rows

_PLAIN = {"normalize_data": False, "real_n_step": None, "rollout_lambda": 0.0, "actor_stride": 1}


class _Original(sac.SAC):
    centres_entropy = False

    def __init__(self, options: SACOptions, task: Task) -> None:
        shared = {name: getattr(options, name) for name in ("encoder", "image", "optimiser")}
        super().__init__(SACLearnerOptions().model_copy(update=_PLAIN | shared), task)
        self.first_alpha = None if options.disable_entropy else 1.0
        self.actor = SquashedActor(options.actor_network, self.actions.size)
        self.critics = Critics(options.critic_network, options.num_critics)


class SAC(ContinuousAgent):
    def __init__(self, options: SACOptions, task: Task) -> None:
        super().__init__(options, task)
        if options.encoder == "image":
            images_of(task, "agent.encoder")  # so that a refusal names the option as it is written here
        self.sac = _Original(options, task)
        self.sampler = uniform_or_hindsight(task, options.batch_size, options.her)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        statistics = self.inputs.init()
        params, training = self.sac.init(key, self.inputs(statistics, blank_rows(self.task, 1).obs))
        return AgentState(params | statistics, hyper, training)

    def starting_from(self, state: AgentState, stored: dict[str, Params]) -> AgentState:
        state = super().starting_from(state, stored)
        return state._replace(training=self.sac.initial_state(state.params))

    def act(self, state: AgentState, carry: None, timestep: TimeStep, key: Array, explore: bool) -> tuple[None, Array]:
        features, noisy = self.inputs(state.params, timestep.obs), explore or not self.options.eval_greedy
        action = self.sac.act(state.params, state.hyper, features, key, noisy, None)
        return None, within_bounds(self.task.action_space, action)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        (params, hyper, training), rows = state, as_rows(batch)
        obs, next_obs = self.inputs(params, rows.obs), self.inputs(params, rows.next_obs)
        rollout = Rollout.of(rows._replace(obs=obs, next_obs=next_obs, reward=hyper["reward_scale"] * rows.reward))
        experience = Experience(rollout, batch, batch)
        own_hyper = hyper | {"pessimism": 1}  # which takes the smallest of the critics' values
        params, training, metrics = self.sac.update(params, training, own_hyper, experience, updates, key)
        return AgentState(params, hyper, training), metrics

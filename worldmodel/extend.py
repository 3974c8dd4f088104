"""What plug-ins are written with. docs/extending.md has their contracts."""

from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState, Decision
from worldmodel.config.options.networks import NetworkOptions, OptimiserOptions
from worldmodel.config.options.section import Number, Positive, Probability, Size, Weight
from worldmodel.config.options.section import Section as Options
from worldmodel.learners.actor_critic import ActorCritic
from worldmodel.learners.contract import Experience, Learner
from worldmodel.learners.dqn import DQN
from worldmodel.learners.sac import SAC
from worldmodel.models.contract import ImaginingModel, RecurrentModel, TimeStep, TrainedModel, WindowLoss
from worldmodel.models.ensemble import Ensemble
from worldmodel.models.extra_losses import ExtraLoss, ModelBatch
from worldmodel.models.latent import LatentModel
from worldmodel.models.observation import ObservationModel
from worldmodel.models.rollouts import Drawn, ImaginedStep, Rollout, Scenario
from worldmodel.models.rssm import RSSM
from worldmodel.networks.layers import MLP, Torso
from worldmodel.networks.one_hot import dense
from worldmodel.networks.optimiser import descend, init_optimiser, optimiser_step
from worldmodel.planners.contract import Imagination, Planner, repeated
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, in_first_episode, n_step_rows

__all__ = [
    "DQN",
    "MLP",
    "RSSM",
    "SAC",
    "ActorCritic",
    "Agent",
    "AgentState",
    "Decision",
    "Drawn",
    "Ensemble",
    "Experience",
    "ExtraLoss",
    "Imagination",
    "ImaginedStep",
    "ImaginingModel",
    "LatentModel",
    "Learner",
    "ModelBatch",
    "NetworkOptions",
    "Number",
    "ObservationModel",
    "OptimiserOptions",
    "Options",
    "Planner",
    "Positive",
    "Probability",
    "RecurrentModel",
    "Rollout",
    "Scenario",
    "Size",
    "Task",
    "TimeStep",
    "Torso",
    "TrainedModel",
    "Transition",
    "Weight",
    "WindowLoss",
    "as_rows",
    "dense",
    "descend",
    "in_first_episode",
    "init_optimiser",
    "n_step_rows",
    "optimiser_step",
    "repeated",
]

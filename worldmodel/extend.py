"""What plug-ins are written with. docs/extending.md has their contracts."""

from environments.task import Task
from worldmodel.config.options.networks import NetworkOptions, OptimiserOptions
from worldmodel.config.options.section import Number, Positive, Probability, Size, Weight
from worldmodel.config.options.section import Section as Options
from worldmodel.learners.actor_critic import ActorCritic
from worldmodel.learners.contract import RealSteps
from worldmodel.learners.dqn import DQN
from worldmodel.models.base import ImaginingModel
from worldmodel.models.contract import Rollout
from worldmodel.models.extra_losses import ExtraLoss, ModelBatch
from worldmodel.models.latent import LatentModel
from worldmodel.models.learned import TrainedModel
from worldmodel.models.observation import ObservationModel
from worldmodel.models.rssm import RSSM
from worldmodel.networks.layers import Torso
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import dense
from worldmodel.networks.optimiser import init_optimiser, optimiser_step
from worldmodel.planners.contract import Imagination, Planner, repeated
from worldmodel.replay.ring import Transition

__all__ = [
    "DQN",
    "MLP",
    "RSSM",
    "ActorCritic",
    "ExtraLoss",
    "Imagination",
    "ImaginingModel",
    "LatentModel",
    "ModelBatch",
    "NetworkOptions",
    "Number",
    "ObservationModel",
    "OptimiserOptions",
    "Options",
    "Planner",
    "Positive",
    "Probability",
    "RealSteps",
    "Rollout",
    "Size",
    "Task",
    "Torso",
    "TrainedModel",
    "Transition",
    "Weight",
    "dense",
    "init_optimiser",
    "optimiser_step",
    "repeated",
]

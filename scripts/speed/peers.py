"""Who races `auto` to a score, each with the settings that its makers give for the task.

SBX 0.28 has those of RL Baselines3 Zoo, and DroQ those of SBX's README with SAC's start. rejax 0.1.3 has those of its
folder configs/gymnax. SheepRL 0.8 has DreamerV3's for control from states, at the smallest size.
"""

from typing import Any, NamedTuple

Options = dict[str, Any]


OURS = "auto"
EVERY = 200  # steps between evaluations, where a learner learns that often


class Race(NamedTuple):
    score: float
    steps: int  # that `auto` is given, as in the task's suite
    sbx: dict[str, tuple[str, Options]]
    rejax: dict[str, Options]
    library: str = "gymnax"  # that we take the task from
    action_repeat: int = 1
    every: int = EVERY
    episodes: int = 16


_WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}
_SAC = {"steps": 20_000, "every": EVERY, "learning_rate": 1e-3}
_DROQ: Options = {"steps": 20_000, "every": EVERY, "gradient_steps": 20, "policy_delay": 20, "qf_learning_rate": 1e-3}
_DROQ |= {"policy_kwargs": {"dropout_rate": 0.01, "layer_norm": True}}
_DQN_CARTPOLE: Options = {"steps": 50_000, "every": 256, "learning_rate": 2.3e-3}
_DQN_CARTPOLE |= {"batch_size": 64, "buffer_size": 100_000}
_DQN_CARTPOLE |= {"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
_DQN_CARTPOLE |= {"exploration_fraction": 0.16, "exploration_final_eps": 0.04, **_WIDE}
_DQN_ACROBOT: Options = {"steps": 100_000, "every": EVERY, "learning_rate": 6.3e-4}
_DQN_ACROBOT |= {"batch_size": 128, "buffer_size": 50_000}
_DQN_ACROBOT |= {"learning_starts": 0, "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1}
_DQN_ACROBOT |= {"exploration_fraction": 0.12, "exploration_final_eps": 0.1, **_WIDE}
_PPO_CARTPOLE: Options = {"steps": 100_000, "every": 256, "n_envs": 8, "n_steps": 32, "batch_size": 256}
_PPO_CARTPOLE |= {"gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20, "learning_rate": 1e-3, "clip_range": 0.2}
_PPO_CARTPOLE |= {"fading": ["learning_rate", "clip_range"]}

_SAC_BODY: Options = {"steps": 1_000_000, "every": 2500, "learning_starts": 10_000}
_CROSSQ_BODY: Options = {"steps": 1_000_000, "every": 1000, "learning_starts": 5000, "learning_rate": 1e-3}
_CROSSQ_BODY |= {"policy_delay": 3, "policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [2048, 2048]}}}
_DROQ_BODY = _DROQ | _SAC_BODY | {"every": 1000}
_ON_BODIES = {"SAC": ("SAC", _SAC_BODY), "DroQ": ("SAC", _DROQ_BODY), "CrossQ": ("CrossQ", _CROSSQ_BODY)}

_TANH, _SWISH = ({"agent_kwargs": {"activation": name}, "gamma": 0.99} for name in ("tanh", "swish"))
_REJAX_PPO = _TANH | {"num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5, "learning_rate": 7.5e-4}
_REJAX_PPO |= {"max_grad_norm": 0.5, "total_timesteps": 100_000, "eval_freq": 500, "gae_lambda": 0.95}
_REJAX_PPO |= {"clip_eps": 0.2, "ent_coef": 0.01, "vf_coef": 0.5}
_REJAX_SAC = {"buffer_size": 10_000, "batch_size": 256, "eval_freq": EVERY}
_DISCRETE_SAC = _REJAX_SAC | _TANH | {"num_envs": 5, "fill_buffer": 1000, "learning_rate": 1e-3, "num_epochs": 2}
_DISCRETE_SAC |= {"total_timesteps": 50_000, "polyak": 0.95}
_PENDULUM_SAC = _REJAX_SAC | _SWISH | {"num_envs": 1, "fill_buffer": 256, "learning_rate": 0.01, "num_epochs": 1}
_PENDULUM_SAC |= {"total_timesteps": 10_000, "polyak": 0.98, "normalize_observations": True}

RACES = {
    "Pendulum-v1": Race(-200, 4000, {"SAC": ("SAC", _SAC), "DroQ": ("SAC", _DROQ)}, {"sac": _PENDULUM_SAC}),
    "CartPole-v1": Race(
        450,
        10_000,
        {"DQN": ("DQN", _DQN_CARTPOLE), "PPO": ("PPO", _PPO_CARTPOLE)},
        {"ppo": _REJAX_PPO, "sac": _DISCRETE_SAC | {"target_entropy_ratio": 0.7}},
    ),
    "Acrobot-v1": Race(
        -100,
        15_000,
        {"DQN": ("DQN", _DQN_ACROBOT)},
        {"ppo": _REJAX_PPO | {"normalize_observations": True}, "sac": _DISCRETE_SAC | {"target_entropy_ratio": 0.1}},
    ),
    "HalfCheetah-v4": Race(5000, 25_000, _ON_BODIES, {}, "gymnasium", every=1000, episodes=5),
    "walker-walk": Race(800, 25_000, _ON_BODIES, {}, "dm_control", action_repeat=2, every=1000, episodes=5),
}

SHEEPRL = [
    *("exp=dreamer_v3_5", "algo=dreamer_v3_5_1M", "env=gym", "env.num_envs=1", "env.sync_env=True"),
    *("algo.cnn_keys.encoder=[]", "algo.mlp_keys.encoder=[state]", "algo.replay_ratio=1", "algo.total_steps=100000"),
    *("env.capture_video=False", "buffer.size=100000", "buffer.memmap=False", "fabric.accelerator=cpu"),
]

"""The names that a config can use."""

from environments.registry import environment_names
from worldmodel.config import trees
from worldmodel.config.loading.layers import flattened
from worldmodel.config.loading.presets import presets
from worldmodel.config.loading.sources import find
from worldmodel.config.loading.suites import built_in_suites
from worldmodel.config.options.agents import ModelBasedOptions
from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import kinds_of


def list_names() -> dict[str, dict[str, str]]:
    """Presets, suites, environments, agents, models, learners and planners, most with a line about them."""
    fields = {
        "agents": Config.model_fields["agent"],
        "models": ModelBasedOptions.model_fields["model"],
        "learners": ModelBasedOptions.model_fields["learner"],
        "planners": ModelBasedOptions.model_fields["planner"],
    }
    return {
        "presets": {name: _about(name) for name in presets()},
        "suites": {name: ", ".join(suite.tasks) for name, suite in built_in_suites().items()},
        "environments": dict.fromkeys(environment_names(), "")
        | {
            "playground/NAME": "MuJoCo Playground's control suite, such as CartpoleSwingup",
            "gymnasium/ID": "any Gymnasium environment, Gymnasium-Robotics' too",
            "MODULE:FACTORY": "your own",
        },
        **{
            title: {kind: cls.__doc__ or "" for kind, cls in kinds_of(field).items()} for title, field in fields.items()
        },
    }


def _about(preset: str) -> str:
    options = flattened(find(preset).with_parents())
    model = trees.get(options, "agent.model.latent") or trees.get(options, "agent.model.kind")
    agent = f"{model} model" if model else trees.get(options, "agent.kind")
    subject = f"{len(options['variants'])} variants" if "variants" in options else agent
    if "env" not in options and "variants" in options and "offline_updates" not in options:
        return f"{subject}, {int(options['steps']):,} steps"
    offline = f"{int(options['offline_updates']):,} offline updates, " if "offline_updates" in options else ""
    return f"{subject} on {trees.get(options, 'env.name', 'a dataset')}, {offline}{int(options['steps']):,} steps"

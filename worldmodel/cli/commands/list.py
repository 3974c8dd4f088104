"""Show the presets, suites, environments, agents, models, learners and planners."""

from argparse import ArgumentParser, Namespace

import worldmodel


def add_arguments(parser: ArgumentParser) -> None:
    topics = ("presets", "suites", "environments", "agents", "models", "learners", "planners")
    parser.add_argument("topic", nargs="?", choices=topics, help="show only these")


def run(options: Namespace) -> None:
    for topic, names in worldmodel.list_names().items():
        if options.topic in (None, topic):
            width = max(map(len, names))
            print(f"{topic}:", *(f"  {name:<{width}}  {about}".rstrip() for name, about in names.items()), sep="\n")

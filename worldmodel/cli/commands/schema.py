"""Print the configs' JSON Schema, which gives editors completion."""

import json
from argparse import ArgumentParser, Namespace

import worldmodel


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'Save it as config.schema.json, and begin a config with "$schema": "./config.schema.json".'


def run(options: Namespace) -> None:
    print(json.dumps(worldmodel.config_schema(), indent=1))

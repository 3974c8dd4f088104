import inspect
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
from helpers import tiny

import worldmodel
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.presets import presets

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_the_presets_and_trains_beside_an_environments_file_with_odd_paths():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert "worldmodel = worldmodel.cli.main:main" in next(Path("site").glob("*/entry_points.txt")).read_text()
    work = Path("my café runs")
    work.mkdir()
    (work / "environments.py").write_text("from probes import Counter as Mine")
    config = tiny(env={"name": "environments:Mine"}) | {"extends": "paper-panflute-replay-high"}
    (work / "été 1.json").write_text(json.dumps(config))
    paths = [Path("site").absolute(), ROOT / "tests"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert str(paths[0]) in run("-c", "import worldmodel; print(worldmodel.__file__)")
    printed = run("-m", "worldmodel", "train", "été 1.json")
    assert "\r" not in printed and "\x1b" not in printed
    assert worldmodel.load(work / "runs/été 1")["meta"]["finished"]


@pytest.mark.parametrize("name", worldmodel.__all__)
def test_every_public_function_documents_its_arguments(name):
    function = getattr(worldmodel, name)
    if inspect.isfunction(function):
        _, _, arguments = (inspect.getdoc(function) or "").partition("Args:\n")
        documented = re.findall(r"^    \**(\w+): \S", arguments.partition("\n\n")[0], re.MULTILINE)
        assert sorted(documented) == sorted(inspect.signature(function).parameters)


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(worldmodel.config_schema()))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_json_schema_accepts_presets_resolved_configs_and_plug_ins(validator, cli):
    assert json.loads(cli("schema")[1]) == validator.schema
    plugged = tiny("observation", agent__learner={"kind": "plugged:ShiftedDQN", "bonus": 1}) | {"$schema": "./x.json"}
    resolved = [make_plan(name).resolved for name in (plugged, "dreamer-cartpole", "crl-ant", "pbt-pendulum")]
    for config in (*presets().values(), plugged, *resolved):
        validator.validate(config)


def test_the_json_schema_gives_each_place_its_own_defaults(validator):
    def hidden_units(kind):
        known = validator.schema["$defs"]
        network = known[known[kind]["properties"]["network"]["$ref"].rpartition("/")[2]]
        return network["anyOf"][0]["properties"]["hidden_units"]["default"]

    assert (hidden_units("LatentModelOptions"), hidden_units("RSSMOptions")) == (200, 64)


@pytest.mark.parametrize(
    "config",
    [
        {"step": 1},
        {"num_seeds": 0},
        {"agent": {"kind": "sac", "model": {}}},
        {"agent": {"model": {"latent": "discrete"}}},
        {"variants": {"a": {"agent": {"learner": {"lr": "high"}}}}},
    ],
)
def test_the_json_schema_marks_mistakes(validator, config):
    assert not validator.is_valid(config)

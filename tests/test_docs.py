"""The manual's blocks are run, briefly. Those marked `bash` need a cluster, a network or hours, and are only parsed."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import worldmodel
from worldmodel.cli.main import _parser
from worldmodel.config.loading.auto import Auto
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.reading import parse_json
from worldmodel.experiment import experiment
from worldmodel.loop.tasks import Tasks

ROOT = Path(__file__).parents[1]
options_page = runpy.run_path(str(ROOT / "scripts" / "write_options.py"))["options_page"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FEW_STEPS = {"steps": 64, "loop.learning_starts": 56, "loop.random_steps": 0, "loop.buffer_size": 64}
FEW_STEPS |= {"eval.every": 32, "eval.episodes": 2, "eval.max_steps": 10, "eval.model_errors": False}


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def commands(text):
    return [shlex.split(line, comments=True) for line in text.splitlines()]


def planned(config, overrides=None):
    return make_plan(config, overrides, auto=Auto(Tasks().facts_of))


def brief_plan(config, overrides, check, **options):
    asked = planned(config, overrides).points[0].config
    briefly = (FEW_STEPS if asked.steps else {}) | ({"offline_updates": 8} if asked.offline_updates else {})
    return make_plan(config, dict(overrides or {}) | briefly, check, **options)


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    """The run that several pages use. From here on, all training is brief."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiment, "make_plan", brief_plan)
        worldmodel.train("quickstart", folder := tmp_path_factory.mktemp("quickstart"), progress=False)
        yield folder


def run(words, cli):
    program, *arguments = words[: words.index(">")] if ">" in words else words
    if program == "python":
        (script,) = arguments
        runpy.run_path(str(ROOT / script), run_name="__main__")
    else:
        assert program == "worldmodel"
        status, _, error = cli(*arguments)
        assert status == 0, (arguments, error)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_works_from_top_to_bottom(page, quickstart, cli, monkeypatch):
    shutil.copytree(quickstart, "runs/quickstart")
    monkeypatch.syspath_prepend(Path.cwd())
    names = {}
    for language, text in blocks(page):
        if file := re.match(r"(?://|#) (\w+\.(?:json|py))\n", text):
            Path(file[1]).write_text(text)
        if language == "json":
            assert planned(parse_json(text)).points
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            for words in commands(text):
                run(words, cli)
        else:
            assert language == "bash"
            for words in commands(text):
                if "worldmodel" in words:
                    _parser().parse_args(words[words.index("worldmodel") + 1 :])


def test_the_page_of_options_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == options_page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"[` ]((?:\w+/)+\w+\.(?:py|sh))\b", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "worldmodel" / path).exists(), path


def test_the_equations_are_where_the_manual_says():
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\|[^|]+\|`(\w+)/(.+\.py)`\|(.+)\|$", page, re.MULTILINE)
    assert len(rows) > 10
    for package, files, functions in rows:
        for file in files.split("`, `"):
            defined = re.findall(r"(?:def|class) (\w+)", (ROOT / "worldmodel" / package / file).read_text())
            assert set(re.findall(r"\w+", functions)) <= set(defined), file


def test_every_page_and_picture_is_linked():
    text = "".join(page.read_text() for page in PAGES)
    assert [file.name for file in (ROOT / "docs").iterdir() if f"{file.name})" not in text] == []


def test_our_side_of_the_tables_of_other_projects_names_exists():
    listed = set(re.findall(r"^\|`(\w+)`", options_page(), re.MULTILINE))
    rows = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs" / "migrating.md").read_text(), re.MULTILINE)
    named = {path.rpartition(".")[2] for row in rows for path in re.findall(r"`(\w+\.[\w.]+)`", row)}
    assert len(named) > 30 and named - listed == set()

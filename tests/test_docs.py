import re
from pathlib import Path

import pytest

import worldmodel
from worldmodel.config.plan import make_plan
from worldmodel.config.reading import parse_json
from worldmodel.config.reference import options_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_page_of_options_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == options_page()


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "json")], ids=len)
def test_configs_in_the_docs_are_valid(text):
    assert make_plan(parse_json(text)).points


@pytest.mark.parametrize(("page", "name"), [("environments.md", "Walk"), ("goals.md", "Slide")])
def test_an_example_environment_keeps_the_contract(page, name):
    names = {}
    exec(blocks(ROOT / "docs" / page, "python")[-1], names)
    assert not worldmodel.check_env(names[name]).warnings


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

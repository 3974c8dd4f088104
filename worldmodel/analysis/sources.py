"""The results that a user names: opening them, what a reader must know of them, and not writing over them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from worldmodel.results.loading import load
from worldmodel.results.merging import differing_between
from worldmodel.results.outputs import check_output, files_read
from worldmodel.results.record import NOTES, Results

OneResult = Results | str | os.PathLike[str]
ResultsLike = OneResult | Sequence[OneResult] | Mapping[str, OneResult]


def named_results(results: ResultsLike) -> dict[str, Results]:
    """A path is named after its last part, or in full where that would be ambiguous."""
    if _is_named(results):
        return {str(name): _opened(each) for name, each in results.items()}
    listed = _listed(results)
    names = [each["meta"].get("name", "run") if isinstance(each, dict) else _short_name(each) for each in listed]
    named = {}
    for number, (name, each) in enumerate(zip(names, listed, strict=True)):
        if names.count(name) > 1:
            name = f"{name} {number + 1}" if isinstance(each, dict) else str(each)
        named[name] = _opened(each)
    return named


def checked_output(
    output: str | os.PathLike[str], suffixes: tuple[str, ...], command: str, overwrite: bool, results: ResultsLike
) -> Path:
    """The path, unless the `command` may not write it, or it holds the data of one of the `results`."""
    path = Path(output).expanduser()
    sources = results.values() if _is_named(results) else _listed(results)
    check_output(path, suffixes, command, overwrite, files_read(sources))
    return path


def caveats(named: Mapping[str, Results]) -> list[str]:
    """What a reader of these results must know."""
    found = []
    for name, results in named.items():
        if not results["meta"].get("finished", True):
            found.append(f"{name} has not finished: each set-up is scored on its runs that have come furthest.")
        if shards := results["meta"].get("shards"):
            found.append(f"{name} holds only {len(shards)} of {shards[0][1]} shards.")
        if edited := results["meta"].get("code_edited"):
            found.append(f"{name} was trained with more than one version of {', '.join(edited)}.")
        found += [f"In {name}, {note}." for kind in NOTES for note in results["meta"].get(kind, [])]
    metas = [results["meta"] for results in named.values()]
    if differing := differing_between(metas, "code"):
        found.append(f"These folders were trained with different versions of {', '.join(differing)}.")
    return found


def _is_named(results: ResultsLike) -> TypeGuard[Mapping[str, OneResult]]:
    return isinstance(results, Mapping) and not isinstance(results.get("runs"), list)


def _listed(results: ResultsLike) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _opened(each: OneResult) -> Results:
    return each if isinstance(each, dict) else load(each)


def _short_name(path: str | os.PathLike[str]) -> str:
    full = Path(path).resolve()
    return full.parent.name if full.name == "results.pkl" else full.name.removesuffix(".out")

"""JSON as people save and type it: any Unicode encoding, comments, trailing commas."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from environments.registry import GymnaxPair
from worldmodel.config.data_frames import as_path
from worldmodel.errors import InputError, brief

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
WHAT_A_CONFIG_NEEDS = 'a config names an env, or a preset to start from, as in {"extends": "quickstart"}'

# Strings are matched too, so that what looks like a comment or a comma inside one is left alone.
_STRING = r'"(?:\\.|[^"\\\n])*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?\*/|(/\*.*)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+[}}\]])")


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for a config")
    try:
        text = data.decode(json.detect_encoding(data))
        is_empty = not _without_comments(text).strip()
        raw = None if is_empty else parse_json(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text (byte {error.start}); save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    if is_empty:
        raise InputError(f"{path} is empty; {WHAT_A_CONFIG_NEEDS}")
    if not isinstance(raw, dict):
        raise InputError(f"{path} must hold one JSON object, {{...}}")
    return raw


def parse_json(text: str) -> Any:
    text = _blanked(_TRAILING_COMMA, _without_comments(text))
    try:
        return plain(json.loads(text, object_pairs_hook=_without_repeats))
    except RecursionError:
        raise InputError(f"nested more than {MAX_DEPTH} levels deep") from None


def _without_comments(text: str) -> str:
    return _blanked(_COMMENT, re.sub(r"\r\n?", "\n", text))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Blanking instead of deleting keeps the line and column of an error true."""
    return pattern.sub(lambda match: match[0] if match.lastindex else re.sub(".", " ", match[0]), text)


def plain(value: Any, depth: int = 0) -> Any:
    """A copy in JSON's own types. Other objects, such as an environment, pass through."""
    if isinstance(value, Mapping | list | tuple | range) and depth >= MAX_DEPTH:
        raise InputError(f"nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, tuple) and len(value) == 2 and callable(getattr(value[0], "action_space", None)):
        return GymnaxPair(*value)
    if isinstance(value, list | tuple | range):
        return [plain(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else as_path(value)


def is_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """`--set key=value` flags. A value is JSON, or else plain text."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {brief(assignment)}: write it as key=value")
        values[key.strip()] = _typed_value(text.strip(), key)
    return values


def _typed_value(text: str, key: str) -> Any:
    words = {"true": True, "false": False, "null": None, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    if text.startswith(("[", "{", '"')):
        try:
            return parse_json(text)
        except ValueError as error:
            raise InputError(f"--set {key}: {brief(text)} is not JSON ({error}); text needs double quotes") from error
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise InputError(f"the key {brief(key)} appears twice in one object")
        result[key] = value
    return result

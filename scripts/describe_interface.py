"""Print, as JSON, the public interface of the `worldmodel` on the path. Each release's archive keeps a copy of this."""

import contextlib
import inspect
import io
import json
import re
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import environments
import worldmodel
from worldmodel import extend
from worldmodel.cli.main import main

RESULTS = ("load_policy", "load_model", "check_env")  # functions whose results have methods of their own
AGENTS = {  # of the classes that plug-ins derive from
    "LatentModel": "DQN",
    "RSSM": "ActorCritic",
    "ObservationModel": "DQN",
}


def arguments_of(function: Any) -> list[list[Any]]:
    """Each one's name, kind and default."""
    parameters = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in parameters]


def described(item: Any) -> dict[str, Any]:
    if not inspect.isclass(item):
        return {"arguments": arguments_of(item)} if inspect.isfunction(item) else {}
    own = [base for base in item.__mro__ if base.__module__.startswith(("worldmodel", "environments"))]
    names = {name for base in own for name in vars(base) if name[0] != "_" or name in ("__init__", "__call__")}
    members = {name: getattr(item, name, None) for name in sorted(names)}
    return {
        "members": {name: arguments_of(x) if inspect.isfunction(x) else None for name, x in members.items()},
        "unpacks": list(getattr(item, "_fields", ())),
        "options": list(getattr(getattr(item, "Options", item), "model_fields", ())),
    }


def public_names() -> dict[str, Any]:
    modules = worldmodel, extend, environments
    names = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    names |= {f"{name}()": inspect.signature(getattr(worldmodel, name)).return_annotation for name in RESULTS}
    return {name: described(item) for name, item in names.items()}


def printed(*arguments: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        if status := main(arguments):
            raise RuntimeError(f"{arguments} ended with {status}")
    return text.getvalue()


def flags() -> dict[str, list[str]]:
    commands = re.findall(r"^    ([a-z][a-z-]+)", printed("--help"), re.MULTILINE)
    return {name: sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", printed(name, "--help")))) for name in commands}


def overriding(name: str, members: dict[str, Any], uses: set[str]) -> type:
    """A plug-in that overrides every method with these very arguments, and notes which are called."""
    base = getattr(extend, name)

    def override(method: str) -> Callable[..., Any]:
        signature = inspect.Signature(
            [
                inspect.Parameter(x, getattr(inspect.Parameter, kind), default=default or inspect.Parameter.empty)
                for x, kind, default in members[method]
            ]
        )

        def call(self: Any, *given: Any, **named: Any) -> Any:
            signature.bind(self, *given, **named)
            if not any("plug_in_checks" in frame.filename for frame in traceback.extract_stack()):
                uses.update([f"{method}()", *(attribute for attribute in vars(self) if attribute[0] != "_")])
            return getattr(base, method)(self, *given, **named)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return type(name, (base,), {method: override(method) for method, arguments in members.items() if arguments})


def uses_of_plug_ins(names: dict[str, Any]) -> dict[str, list[str]]:
    """For each base class, the methods that an update calls, and the attributes that they find."""
    uses: dict[str, set[str]] = {name: set() for pair in AGENTS.items() for name in pair}
    for name, found in uses.items():
        globals()[name] = overriding(name, names[f"worldmodel.extend.{name}"]["members"], found)
    for model, learner in AGENTS.items():
        agent = {"model": {"kind": f"{__name__}:{model}"}, "learner": {"kind": f"{__name__}:{learner}"}}
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "config.json")
            config.write_text(json.dumps({"env": {"name": "PanFlute"}, "agent": {"kind": "model_based", **agent}}))
            printed("train", str(config), "--dry-run")
    return {name: sorted(found) for name, found in uses.items()}


def interface(released: dict[str, Any] | None = None) -> dict[str, Any]:
    names = public_names()
    return {"names": names, "flags": flags(), "uses": uses_of_plug_ins(released["names"] if released else names)}


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))

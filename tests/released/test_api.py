"""Programs written against a release keep working. `api.json` lists its names, arguments and flags."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import typer.main

from sennit.cli.main import app

RELEASED = json.loads((Path(__file__).parent.parent / "fixtures" / "v1" / "api.json").read_text("utf-8"))


def assert_accepts(function, arguments):
    """`arguments` is like `a b=1 :c=None **rest`, where a colon marks one that is passed by name."""
    today = inspect.signature(function).parameters
    positional = [name for name, p in today.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    released = [word.partition("=") for word in arguments.replace(", ", ",").split()]
    for place, (name, has_default, default) in enumerate(released):
        if name.startswith("*"):
            kind = inspect.Parameter.VAR_KEYWORD if name.startswith("**") else inspect.Parameter.VAR_POSITIONAL
            assert any(p.kind == kind for p in today.values()), f"{function} lost {name}"
            continue
        parameter = today[name.lstrip(":")]
        assert name.startswith(":") or positional[place] == name
        if has_default and default != "...":
            # A default of None stands for one that is worked out from the other arguments.
            assert parameter.default is None or repr(parameter.default).replace(", ", ",") == default
    known = {name.lstrip(":*") for name, _, _ in released}
    required = {name for name, p in today.items() if p.default is p.empty and "VAR" not in p.kind.name}
    assert required <= known


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_released_name_keeps_its_arguments(path):
    released, found = RELEASED["names"][path], pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    if released["arguments"]:
        assert_accepts(found, released["arguments"])
    for name, arguments in released.get("members", {}).items():
        member = getattr(found, name)
        if arguments:
            assert_accepts(member, arguments)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(command):
    options = typer.main.get_command(app).commands[command].params
    assert set(RELEASED["flags"][command]) <= {flag for o in options for flag in o.opts + o.secondary_opts}

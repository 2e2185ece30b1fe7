"""Programs written against a release keep working. `stored/interface-*.json` record releases, and are never redone."""

import inspect
import json

import pytest
from conftest import ROOT
from typer.main import get_command

import memlab
from memlab.cli import app

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/stored/interface-*.json"))}
NAMES = [(release, name) for release, recorded in RELEASES.items() for name in recorded["names"]]
COMMANDS = [(release, name) for release, recorded in RELEASES.items() for name in recorded["commands"]]


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def flags(command):
    return {
        flag: {"required": p.required, "default": str(p.default), "multiple": p.multiple}
        for p in command.params
        for flag in (*p.opts, *p.secondary_opts)
    }


def assert_takes_the_same_calls(function, then):
    now = {parameter["name"]: parameter for parameter in parameters(function)}
    has_options = any(parameter["kind"] == "VAR_KEYWORD" for parameter in now.values())
    positional = [parameter for parameter in then if parameter["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert list(now.values())[: len(positional)] == positional
    for parameter in then:
        if parameter["kind"] == "KEYWORD_ONLY":
            assert now.get(parameter["name"], has_options and parameter) == parameter
        assert has_options or parameter["kind"] != "VAR_KEYWORD"
    added = [now[name] for name in now.keys() - {parameter["name"] for parameter in then}]
    assert all(parameter["default"] is not None or parameter["kind"].startswith("VAR") for parameter in added)


@pytest.mark.parametrize(("release", "name"), NAMES)
def test_a_released_name_keeps_its_arguments_and_attributes(release, name):
    then, value = RELEASES[release]["names"][name], getattr(memlab, name)
    assert name in dir(memlab)
    if then["parameters"] is not None:
        assert_takes_the_same_calls(value, then["parameters"])
    for attribute, arguments in then["attributes"].items():
        assert hasattr(value, attribute), attribute
        if arguments is not None:
            assert_takes_the_same_calls(getattr(value, attribute), arguments)


@pytest.mark.parametrize(("release", "name"), COMMANDS)
def test_a_released_command_keeps_its_flags(release, name):
    then, now = RELEASES[release]["commands"][name], flags(get_command(app).commands[name])
    assert {flag: now.get(flag) for flag in then} == then
    assert not [flag for flag in now.keys() - then.keys() if now[flag]["required"]]

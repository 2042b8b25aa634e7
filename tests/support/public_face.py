"""The public face of whichever mmlab is imported, as plain values.

tests/formats/public-face-*.json are this for the releases. They are never written again.
"""

import contextlib
import importlib
import inspect
import io
import json

import mmlab

_CASE = "guard4-square-image.json"


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, path)}
    if not isinstance(value, dict):
        return set()
    return {
        k for key, item in value.items() for k in (f"{path}{key}", *_keys(item, f"{path}{key}."))
    }


def json_keys(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module("mmlab.cli").main([*map(str, words), "--json"])
    return sorted(_keys(json.loads(printed.getvalue())))


def offline_commands():
    return {
        "cost": ["qwen2.5-vl", "640x480", "9000x9"],
        "outputs": [mmlab.sample("outputs.jsonl")],
        "diagnose": [mmlab.sample(_CASE)],
        "scan": [mmlab.sample("house.png"), "--model", "guard4", "--vllm", "0.9.2"],
        "lab": ["notebooks-copy", "--no-open"],
    }


def real_commands():
    case = mmlab.sample("gemma3-newline-control.json")
    return {
        "verify": [case, "--vllm", "0.36.0"],
        "bisect": [case, "--first", "0.36.0"],
        "envs": [],
    }


def public_face():
    functions = {
        n: getattr(mmlab, n) for n in mmlab.__all__ if inspect.isfunction(getattr(mmlab, n))
    }
    parser = importlib.import_module("mmlab.cli.parser").build_parser()
    commands = {
        name: [
            action.option_strings or action.metavar or action.dest for action in command._actions
        ]
        for name, command in parser._subparsers._group_actions[0].choices.items()
    }
    return {
        "names": sorted(mmlab.__all__),
        "functions": {name: _parameters(function) for name, function in functions.items()},
        "commands": commands,
    }

"""Run inside one vLLM release, and print what its own parser takes. See record_flags.py.

Its input, on stdin, is JSON with `forms` (sample values by name) and `commands` (lists of words).
"""

import argparse
import dataclasses
import inspect
import json
import os
import sys
from typing import Any, NoReturn

from machine import describe_machine, find


def refuse(parser: Any, message: str) -> NoReturn:
    raise ValueError(message)


def takes(parse: Any, *arguments: Any) -> bool:
    try:
        parse(*arguments)
    except (Exception, SystemExit):
        return False
    return True


def describe(parser: Any, action: argparse.Action, forms: dict[str, str]) -> dict[str, Any]:
    tried = forms if action.nargs != 0 else {}
    return {
        "spellings": [
            text for text, owner in parser._option_string_actions.items() if owner is action
        ],
        "nargs": action.nargs,
        "choices": sorted(str(choice) for choice in action.choices or ()),
        "forms": [name for name, text in tried.items() if takes(parser._get_value, action, text)],
    }


def main() -> None:
    asked = json.load(sys.stdin)
    describe_machine({})
    argparse.ArgumentParser.error = refuse
    parser = find("FlexibleArgumentParser", "utils.argparse_utils", "utils")()
    command = find("ServeSubcommand", "entrypoints.cli.serve")()
    serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
    fields = dataclasses.fields(find("AsyncEngineArgs", "engine.arg_utils"))
    parameters = inspect.signature(find("LLM", "entrypoints.llm").__init__).parameters
    answer = {
        "flags": [
            describe(serve, action, asked["forms"])
            for action in serve._actions
            if action.option_strings
        ],
        "keywords": sorted({*parameters, *(field.name for field in fields)} - {"self", "kwargs"}),
        "accepted": [takes(parser.parse_args, ["serve", *words]) for words in asked["commands"]],
    }
    print(f"\n{json.dumps(answer)}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()

"""Run inside one vLLM release, and print which serve commands it refuses. See record_startups.py.

Its input, on stdin, is a JSON list of cases, each with `gpu`, `variables` and `arguments`. A case
goes through all that vLLM does before it starts a worker: the parser, the server's own checks and
the engine's config.
"""

import argparse
import json
import os
import sys
from typing import Any, NoReturn
from unittest import mock

from machine import describe_machine, find, gpu

PLACES = ("entrypoints.common.cli_args", "entrypoints.openai.cli_args")
SERVERS = ("entrypoints.launchers.launcher", "entrypoints.openai.api_server")


def refuse(parser: Any, message: str) -> NoReturn:
    raise ValueError(message)


def start(parser: Any, case: dict[str, Any]) -> None:
    gpu.update(case["gpu"])
    os.environ.update(case["variables"])
    visible = case["variables"].get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    platform = type(find("current_platform", "platforms"))
    platform.device_count = classmethod(lambda _: len(visible))
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "cuda_device_count_stateless" in vars(module):
            module.cuda_device_count_stateless = lambda: len(visible)
    args = parser.parse_args(["serve", *case["arguments"]])
    args.model = args.model_tag
    find("validate_parsed_serve_args", *PLACES, "entrypoints.launchers.cli_args")(args)
    if validate := find("validate_api_server_args", *PLACES, *SERVERS):
        validate(args)
    context = find("UsageContext", "usage.usage_lib").OPENAI_API_SERVER
    engine_args = find("AsyncEngineArgs", "engine.arg_utils").from_cli_args(args)
    engine_args.create_engine_config(usage_context=context)
    for name in case["variables"]:  # vLLM reads its variables when it first needs them
        getattr(sys.modules["vllm.envs"], name, None)


def error_of(parser: Any, case: dict[str, Any]) -> str:
    with mock.patch.dict(os.environ):
        try:
            start(parser, case)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return ""


def error_in_a_fork(parser: Any, case: dict[str, Any]) -> str:
    """A release keeps some of one start's settings in shared defaults, so each gets a process."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, error_of(parser, case)[:1000].encode())
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        error = pipe.read()
    _, status = os.waitpid(child, 0)
    if status:
        raise RuntimeError(f"The probe died on {case}.")
    return error


def main() -> None:
    cases = json.load(sys.stdin)
    describe_machine({})
    argparse.ArgumentParser.error = refuse
    parser = find("FlexibleArgumentParser", "utils.argparse_utils", "utils")()
    command = find("ServeSubcommand", "entrypoints.cli.serve")()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    for model in {case["arguments"][0] for case in cases}:  # so that no fork has to import it
        error_of(parser, {"gpu": {}, "variables": {}, "arguments": [model]})
    errors = [error_in_a_fork(parser, case) for case in cases]
    print(f"\n{json.dumps(errors)}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()

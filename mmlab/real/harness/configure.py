"""Takes a serve command through all of vLLM's own checks, up to the engine's config."""

import argparse
import os
import sys
from functools import cache
from typing import Any, NoReturn
from unittest import mock

from machine import find, gpu

# Where the releases keep the function that runs the API server, and its checks.
SERVER_MODULES = (
    *("entrypoints.launchers.api_server.entry", "entrypoints.launchers.launcher"),
    "entrypoints.openai.api_server",
)
_LAUNCHERS = ("uvloop", "run_server", "run_multi_api_server", "run_headless", "run_dp_supervisor")


def _refuse_flags(parser: Any, message: str) -> NoReturn:
    raise ValueError(message)


@cache
def serve_command() -> tuple[Any, Any]:
    """Return vLLM's `serve` command and its parser, which takes long to build."""
    command = find("ServeSubcommand", "entrypoints.cli.serve")()
    parser = find("FlexibleArgumentParser", "utils.argparse_utils", "utils")()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    return command, parser


def _checked_arguments(words: list[str]) -> Any:
    """Run `vllm serve` on the words until it would launch something, and return its arguments."""
    command, parser = serve_command()
    module = sys.modules[type(command).__module__]
    launchers: dict[str, Any] = {name: mock.Mock() for name in _LAUNCHERS if name in vars(module)}
    with mock.patch.object(argparse.ArgumentParser, "error", _refuse_flags):
        args = parser.parse_args(["serve", *words])
    command.validate(args)
    with mock.patch.multiple(module, **launchers):
        command.cmd(args)
    if validate := find("validate_api_server_args", *SERVER_MODULES):
        validate(args)
    return args


def engine_config(args: Any, offline: bool) -> Any:
    usage = find("UsageContext", "usage.usage_lib")
    context = usage.LLM_CLASS if offline else usage.OPENAI_API_SERVER
    engine_args = find("AsyncEngineArgs", "engine.arg_utils").from_cli_args(args)
    return engine_args.create_engine_config(usage_context=context)


def runs_v0() -> bool:
    """Return whether the last config chose the old engine."""
    wants_v0 = not getattr(sys.modules["vllm.envs"], "VLLM_USE_V1", True)
    return wants_v0 and find("Scheduler", "core.scheduler") is not None


def _check_dtype(config: Any) -> None:
    """Run the dtype check that a worker makes when it starts."""
    if gpu["capability"] < [8, 0]:
        platform = find("current_platform", "platforms")
        check = getattr(type(platform), "check_if_supports_dtype", None) or find(
            "_check_if_gpu_supports_dtype", "worker.worker", "v1.worker.gpu_worker"
        )
        check(config.model_config.dtype)


def configure(deployment: dict[str, Any]) -> tuple[Any, Any]:
    """Return the release's parsed arguments and its config, or raise what it raises."""
    gpu.update(deployment["gpu"], capability=list(deployment["gpu"]["capability"]))
    os.environ.update(deployment["env"])
    args = _checked_arguments([deployment["model"], *deployment["arguments"]])
    config = engine_config(args, deployment["offline"])
    _check_dtype(config)
    return args, config

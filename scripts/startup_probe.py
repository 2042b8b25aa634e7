"""Runs inside a release, as a script for the harness's listener. See record_commands.py."""

import dataclasses
import enum
import sys
from typing import Any

from api_server import failure
from configure import configure


def settings_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """Return the numbers, switches and names in a config and in the configs within it."""
    settings = {}
    for field in dataclasses.fields(config):
        value, name = getattr(config, field.name, None), prefix + field.name
        if dataclasses.is_dataclass(value) and field.name.endswith("_config") and not prefix:
            settings |= settings_of(value, f"{field.name.removesuffix('_config')}.")
        elif isinstance(value, enum.Enum):
            settings[name] = value.name
        elif isinstance(value, bool | int | float | str) and not field.name.startswith("_"):
            settings[name] = value
    return settings


def answer(deployment: dict[str, Any]) -> dict[str, Any]:
    """Return how the release fails before it starts a worker, or else its resolved settings."""
    try:
        config = configure(deployment)[1]
        for name in deployment["env"]:  # vLLM reads its variables when it first needs them
            getattr(sys.modules["vllm.envs"], name, None)
    except (Exception, SystemExit) as error:
        return failure(error, is_configured=False)
    settings, cache = settings_of(config), config.cache_config
    utilization = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    return {"settings": settings | {"cache.gpu_memory_utilization": utilization}}

"""Stand-ins for the hardware: a GPU that only describes itself, and empty compiled kernels."""

import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

_COMPILED = re.compile(r"vllm\.(?:\w+\.)*_\w*C(?:_\w+)?")
_RAM = 2**41
gpu: dict[str, Any] = {"name": "H100", "memory_gib": 80, "capability": [9, 0]}
gpu["count"] = 1024  # so that no parallel size runs short of them


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads empty modules for the kernels, and patched files in place of their originals."""

    def __init__(self, patched: dict[str, str]) -> None:
        self._patched = patched

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name in self._patched:
            return importlib.util.spec_from_file_location(name, self._patched[name])
        return importlib.machinery.ModuleSpec(name, self) if _COMPILED.fullmatch(name) else None

    def exec_module(self, module: Any) -> None:
        pass


def fill(function: Callable[..., Any], **values: Any) -> Any:
    """Call a function with the values that it accepts, and None for other required parameters."""
    parameters = inspect.signature(function).parameters.values()
    wanted = [p for p in parameters if p.name in values or p.default is p.empty]
    return function(**{p.name: values.get(p.name) for p in wanted if p.kind != p.VAR_KEYWORD})


def find(name: str, *modules: str) -> Any:
    """Return `name` from the first of these vLLM modules that has it, or None."""
    for module in modules:
        try:
            attribute = getattr(importlib.import_module(f"vllm.{module}"), name, None)
        except ModuleNotFoundError as error:
            if not f"vllm.{module}.".startswith(f"{error.name}."):
                raise
            continue
        if attribute is not None:
            return attribute
    return None


def _platform_class() -> Any:
    """Return the release's own CUDA platform class, reporting the GPU that `gpu` describes."""
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers: dict[str, Callable[[], Any]] = {
        "get_device_capability": lambda: DeviceCapability(*gpu["capability"]),
        "get_device_name": lambda: f"NVIDIA {gpu['name']}",
        "get_device_total_memory": lambda: gpu["memory_gib"] * 2**30,
        "device_count": lambda: gpu["count"],
        "is_pin_memory_available": lambda: False,
        "is_cumem_allocator_available": lambda: True,
        "import_kernels": lambda: None,
    }
    methods = {name: classmethod(lambda *_, ask=ask, **__: ask()) for name, ask in answers.items()}
    return type("DescribedGpu", (NonNvmlCudaPlatform,), methods)


def _describe_host() -> None:
    """Give vLLM a large host, and ports that it does not have to open in order to find them."""
    import psutil

    memory = psutil.virtual_memory()._replace(total=_RAM, available=_RAM)
    mock.patch("psutil.virtual_memory", lambda: memory).start()
    ports = itertools.count(29550)
    answers = {
        "_cuda_device_count_stateless": lambda *_: gpu["count"],
        "_get_open_port": lambda *_, **__: next(ports),
    }
    for name, answer in answers.items():
        if real := find(name, "utils.torch_utils", "utils.network_utils", "utils"):
            setattr(sys.modules[real.__module__], name, answer)


def describe_machine(patched: dict[str, str]) -> None:
    """Import vLLM with the stand-ins. Call this first: early releases read the GPU on import."""
    sys.meta_path.insert(0, _Finder(patched))
    # The first releases' kernel cache needs an old version of triton.
    sys.modules["vllm.triton_utils.custom_cache_manager"] = mock.MagicMock()
    import torch

    torch.cuda.get_device_capability = lambda *_: tuple(gpu["capability"])
    real_lookup = type(torch.ops._C).__getattr__

    def lookup(namespace: Any, name: str) -> Any:
        """Answer "no" when a module asks, on import, whether the kernels support something."""
        asks = namespace.name.endswith("_C") and "support" in name
        return (lambda *_: False) if asks else real_lookup(namespace, name)

    type(torch.ops._C).__getattr__ = lookup
    # The package is imported by hand, so that the platform is set before vllm/__init__.py runs.
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.loader
    vllm = sys.modules["vllm"] = importlib.util.module_from_spec(spec)
    platforms = importlib.import_module("vllm.platforms")
    # Modules that the CUDA platform imports keep this object, so it changes class in place.
    platform = vars(platforms)["_current_platform"] = find(
        "UnspecifiedPlatform", "platforms.interface"
    )()
    platform.__class__ = _platform_class()
    spec.loader.exec_module(vllm)
    _describe_host()
    # Inspect model classes in this process, because a subprocess would lack the stand-ins.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run()).start()

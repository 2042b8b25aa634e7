"""Record the names that a report may publish, because they stand in released source code.

    python scripts/record_public_names.py [RELEASE ...]

The names of the given vLLM releases are added to the file. Without a release it is written anew.
"""

import gzip
import json
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from wheel_source import unpacked

from mmlab.core.releases import RELEASES
from mmlab.reports.public_names import POLICY, SOURCE_NAMES

TRANSFORMERS_RELEASES = ("4.50.0", "4.53.2", "4.57.1", "5.25.0", "5.27.1")
# As installed from constraints.txt. Their files seldom move, so one release of each is enough.
LIBRARIES = (
    *("tokenizers", "huggingface_hub", "safetensors", "torch", "torchvision", "bitsandbytes"),
    *("numpy", "PIL", "av", "soundfile", "jinja2", "pydantic", "zmq", "anyio", "httpx"),
    *("httpcore", "requests", "urllib3", "openai", "fastapi", "starlette", "uvicorn", "aiohttp"),
)
STANDARD_LIBRARY = ("asyncio", "concurrent", "multiprocessing", "json", "importlib", "http")
_NEVER_SERVES = re.compile(r"(?:^|/)(?:tests?|testing|onnx|ao|fx|_inductor|_export|f2py)/")
_FUNCTION = re.compile(r"(?m)^\s*(?:async )?def (\w+)")
_CLASS = re.compile(r"(?m)^\s*class (\w+)")
_HUB_ID = re.compile(rf"\b(?:{'|'.join(POLICY['publishers'])})/[\w.-]*\w", re.ASCII)


def package_folders(asked: list[str]) -> Iterator[Path]:
    yield from (unpacked("vllm", name) for name in asked or (release.name for release in RELEASES))
    yield from (unpacked("transformers", version) for version in TRANSFORMERS_RELEASES)
    yield from (Path(sysconfig.get_path("purelib"), name) for name in LIBRARIES)
    yield from (Path(sysconfig.get_path("stdlib"), name) for name in STANDARD_LIBRARY)


def record(asked: list[str]) -> None:
    names: dict[str, set[str]] = {key: set() for key in ("files", "functions", "classes", "models")}
    if asked:
        earlier = json.loads(gzip.decompress(SOURCE_NAMES.read_bytes()))
        names = {key: set(earlier[key]) for key in names}
    for folder in package_folders(asked):
        for path in folder.rglob("*.py"):
            name = path.relative_to(folder.parent).as_posix()
            if _NEVER_SERVES.search(name):
                continue
            source = path.read_text("utf-8", "replace")
            names["files"].add(name)
            names["functions"].update(_FUNCTION.findall(source))
            names["classes"].update(_CLASS.findall(source))
            names["models"].update(_HUB_ID.findall(source))
    text = json.dumps({key: sorted(values) for key, values in names.items()})
    SOURCE_NAMES.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    record(sys.argv[1:])

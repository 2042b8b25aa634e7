"""The types of part that mmlab calls refused, against each release's own table of parsers."""

import json
import re

import pytest

import mmlab
from mmlab.simulate.request_checks import LATER_TYPES, NEVER_TYPES
from tests.support import assets

EDGES = ["0.9.1", "0.10.0", "0.11.1", "0.12.0"]


def own_types(version):
    package = assets.real_vllm(version).path[-2] / "vllm"
    sources = (each.read_text() for each in package.rglob("*.py"))
    tables = (re.search(r"(?ms)^MM_PARSER_MAP\b.*?^}", source) for source in sources)
    return set(re.findall(r'(?m)^    "(\w+)":', next(filter(None, tables))[0]))


def is_refused(kind, version):
    part = {"type": kind, "text": "Hi"} if "text" in kind else {"type": kind}
    if kind == "image_url":
        part[kind] = {"url": "https://example.com/cat.jpg"}
    body = {
        "model": "Qwen/Qwen2.5-VL-7B-Instruct",
        "messages": [{"role": "user", "content": [part]}],
    }
    paste = f"curl localhost:8000/v1/chat/completions -d '{json.dumps(body)}'"
    return any(f'"{kind}"' in each.message for each in mmlab.diagnose(paste, vllm=version).errors)


@pytest.mark.parametrize(
    "version", ["0.9.2", "0.35.0", *(pytest.param(e, marks=pytest.mark.slow) for e in EDGES)]
)
def test_a_type_is_refused_where_the_release_has_no_parser_for_it(version):
    kinds = {"text", "image_url", *LATER_TYPES, *NEVER_TYPES}
    assert {kind for kind in kinds if is_refused(kind, version)} == kinds - own_types(version)

"""The choice of `auto`, against the code of the release itself."""

import __future__

import ast
import collections
import functools
import logging

import jinja2
import pytest

import mmlab
from mmlab.core.releases import find_release
from mmlab.models.registry import all_families
from mmlab.models.template import ChatTemplate
from tests.support import assets

LOOP = "{% for part in PARTS %}{{ part.text }}{% endfor %}"
OVER_CONTENT = "{% for m in MESSAGES %}" + LOOP.replace("PARTS", "m.content") + "{% endfor %}"
MACRO = "{% macro show(NAME) %}" + LOOP.replace("PARTS", "NAME") + "{% endmacro %}"
OVER_MESSAGES = "{{% for m in messages %}}{}{{% endfor %}}"
TEMPLATES = [
    *(
        OVER_MESSAGES.format(LOOP.replace("PARTS", parts))
        for parts in (
            "m.content",
            "m['content']",
            "m.content[1:] | selectattr('type', 'equalto', 'text')",
            "m.get('content')",
            "(m.content or [])",
            "messages[0].content",
            "m.reasoning.content",
        )
    ),
    OVER_MESSAGES.format("{{ m.content }}"),
    OVER_MESSAGES.format("{% set content = m.content %}" + LOOP.replace("PARTS", "content")),
    OVER_MESSAGES.format("{% set parts = m.content %}" + LOOP.replace("PARTS", "parts")),
    OVER_MESSAGES.format("{% for kind, text in m.content %}{% endfor %}"),
    "{% for i in range(messages | length) %}"
    + LOOP.replace("PARTS", "messages[i].content")
    + "{% endfor %}",
    *(
        MACRO.replace("NAME", name) + OVER_MESSAGES.format("{{ show(" + argument + ") }}")
        for name in ("content", "parts")
        for argument in ("m.content", f"{name}=m['content']", "m.other")
    ),
    *(
        setting + OVER_CONTENT.replace("MESSAGES", name)
        for setting, name in (
            ("{% set rest = messages[1:] %}{% set last = rest | list %}", "last"),
            ("{% set rest = messages[1:] if x else messages %}", "rest"),
            ("{% set ns = namespace(rest=messages) %}", "ns.rest"),
            ("{% set ns = namespace() %}{% set ns.rest = messages[1:] %}", "ns.rest"),
            ("{% set ns = namespace() %}{% set ns.count = messages | length %}", "messages"),
            ("{% set a, b = messages %}", "messages"),
            ("{% for i, m in messages %}{% endfor %}", "messages"),
        )
    ),
    *dict.fromkeys(family.template for family in all_families()),
]
EDGES = ["0.8.0", "0.21.0", "0.22.0", "0.29.0", "0.30.0", "0.32.0", "0.33.0"]


def own_detection(version):
    """The release's functions, lifted from its source, since importing it all takes a minute."""
    package = assets.real_vllm(version).path[-2] / "vllm"
    files = (package / "renderers" / "hf.py", package / "entrypoints" / "chat_utils.py")
    source = next(f.read_text() for f in files if f.exists() and "def _is_var_" in f.read_text())
    wanted = ("_is_", "_iter_nodes", "_attr_dotted", "_detect_content_format")
    functions = [n for n in ast.parse(source).body if getattr(n, "name", "").startswith(wanted)]
    names = {
        "jinja2": jinja2,
        "deque": collections.deque,
        "lru_cache": functools.lru_cache,
        "logger": logging.getLogger("vllm"),
        "_try_extract_ast": jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse,
    }
    lazy = __future__.annotations.compiler_flag
    exec(compile(ast.Module(functions, []), version, "exec", lazy), names)
    return functools.partial(names["_detect_content_format"], default="string")


@pytest.mark.parametrize(
    "version", ["0.9.2", "0.36.0", *(pytest.param(e, marks=pytest.mark.slow) for e in EDGES)]
)
def test_auto_chooses_as_the_release_does(version):
    theirs = list(map(own_detection(version), TEMPLATES))
    release, _ = find_release(version)
    ours = [ChatTemplate(source, {}).content_format(release) for source in TEMPLATES]
    assert dict(zip(TEMPLATES, ours, strict=True)) == dict(zip(TEMPLATES, theirs, strict=True))
    assert set(theirs) == {"string", "openai"}


def test_a_template_that_vllm_cannot_trace_brings_the_newline_fault(gemma_folder, tmp_path):
    for file in gemma_folder.iterdir():
        if not file.name.startswith("chat_template"):
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}<start_of_turn>user\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.get('content') %}"
        "{{ part.text or '<start_of_image>' }}{% endfor %}{% endif %}<end_of_turn>\n{% endfor %}"
    )
    request = [{"role": "user", "content": [(64, 64), "What is it?"]}]
    diagnosis = mmlab.diagnose(request, model=tmp_path, vllm="0.36.0", gpu="L4")
    assert (diagnosis.trace.content_format, diagnosis.codes[0]) == ("string", "newline-merge")

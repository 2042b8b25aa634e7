"""List where vLLM and transformers raise, from the syntax trees of their released wheels.

    python scripts/error_sites.py

The wheels' Python files are parsed, and never imported. The script writes
tests/error_sites/sites.jsonl, which the tests hold against the catalogue, and the releases that
use each of the catalogue's wordings.
"""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wheel_source import unpacked

from mmlab.core import known_errors as known
from mmlab.core.releases import NEWEST

ROOT = Path(__file__).parents[1]
RELEASES = {
    "vllm": ("0.8.0", "0.9.2", "0.11.0", "0.19.0", "0.35.0", NEWEST.name),
    "transformers": ("4.50.0", "4.57.1", "5.25.0"),
}
_VLLM_MODELS = r"gemma3_mm|gemma3n_mm|gemma4_mm|mllama4?|qwen2(_5)?_vl|qwen3_vl|pixtral|mistral3"
_VLLM_MODELS += r"|idefics3|llava|internvl|registry|utils"
_TRANSFORMERS_MODELS = r"gemma3n?|gemma4|llama4|mllama|qwen2(_5)?_vl|qwen3_vl|pixtral|mistral3"
_TRANSFORMERS_MODELS += r"|smolvlm|idefics3|llava(_next|_onevision)?|internvl|glm4v|paligemma"
SURVEYED = {
    "vllm": (
        # the multimodal path
        r"multimodal/.*|connections|inputs/.*|v1/engine/(input_)?processor",
        rf"model_executor/models/({_VLLM_MODELS})",
        # chat handling
        r"entrypoints/(chat_utils|llm|openai/(serving_(chat|engine)|(chat_completion|engine)/serving))",
        r"entrypoints/generate/base/.*|entrypoints/openai/chat_completion/protocol",
        r"renderers/(base|hf|mistral|params|chat_utils/.*|inputs/.*)",
        r"(transformers_utils/)?tokenizers/mistral",
        # start-up checks
        r"config(/(__init__|model|scheduler|multimodal|cache))?|engine/arg_utils",
        r"entrypoints/(openai|launchers)/cli_args|transformers_utils/(config|processor|tokenizer)",
        r"tokenizers/hf|v1/core/(kv_cache_utils|encoder_cache_manager)",
    ),
    "transformers": (
        r"processing_utils|image_(utils|transforms|processing_(base|utils(_fast)?|backends))",
        r"video_(utils|processing_utils)",
        rf"models/({_TRANSFORMERS_MODELS})/(modeling|(image_|video_)?processing)_\w+",
    ),
}
_FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%[sdr]")
_SHORTEST_TELLING = 40  # characters; a shorter wording may come from any library
_REGISTRIES = ("_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Site(NamedTuple):
    file: str
    scope: str
    message: str  # with {} for each part that is only known at run time


def wording(node: ast.expr, names: dict[str, str]) -> str:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=values):
            return "".join(wording(value, names) for value in values)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return wording(left, names) + wording(right, names)
        case ast.BinOp(left=text, op=ast.Mod()) | ast.Call(ast.Attribute(text, "format")):
            return _FORMAT_FIELD.sub("{}", wording(text, names))
        case ast.Name(id=name) | ast.FormattedValue(ast.Name(id=name)):
            return names.get(name, "{}")
    return "{}"


def _message(node: ast.AST) -> ast.expr | None:
    """What a raise, an assert or one of transformers' checks says, where it says anything."""
    match node:
        case ast.Raise(exc=ast.Call(args=[first, *_])):
            return first
        case ast.Raise(exc=ast.Call(keywords=[ast.keyword("message" | "detail", value), *_])):
            return value
        case ast.Assert(msg=message):
            return message
        case ast.Call(func=ast.Name(id="torch_compilable_check"), args=[_, message, *_]):
            return message
    return None


def _sites(node: ast.AST, file: str, scope: str, names: dict[str, str]) -> Iterator[Site]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.ClassDef, *_FUNCTIONS)):
            yield from _sites(child, file, f"{scope}.{child.name}".lstrip("."), dict(names))
            continue
        if isinstance(child, ast.Assign) and isinstance(name := child.targets[0], ast.Name):
            names[name.id] = wording(child.value, names)
        if message := _message(child):
            yield Site(file, scope, " ".join(wording(message, names).split()))
        elif not isinstance(child, ast.expr):
            yield from _sites(child, file, scope, names)


def sites_in(package: Path, surveyed_only: bool) -> Iterator[Site]:
    for path in sorted(package.rglob("*.py")):
        file = path.relative_to(package).with_suffix("").as_posix()
        if not surveyed_only or re.fullmatch("|".join(SURVEYED[package.name]), file):
            with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
                tree = ast.parse(path.read_bytes())
            yield from _sites(tree, f"{package.name}/{file}.py", "", {})


def write_sites() -> None:
    """One line a distinct message, with each place that raises it and each release that has it."""
    places, releases = defaultdict(dict), defaultdict(dict)
    for package, versions in RELEASES.items():
        for version in versions:
            for site in sites_in(unpacked(package, version), surveyed_only=True):
                places[site.message][f"{site.file}:{site.scope}"] = None
                releases[site.message][f"{package} {version}"] = None
    rows = (
        {"message": message, "places": list(places[message]), "releases": list(releases[message])}
        for message in sorted(places, key=lambda message: next(iter(places[message])))
    )
    path = ROOT / "tests" / "error_sites" / "sites.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def registered(package: Path) -> Iterator[str]:
    """The multimodal architectures in a release's registry."""
    tree = ast.parse((package / "model_executor" / "models" / "registry.py").read_bytes())
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Dict(keys, places)) if name in _REGISTRIES:
                for key, place in zip(keys, places, strict=True):
                    # The transformers backend runs text models too.
                    is_multimodal = "MULTIMODAL" in (name + ast.unparse(place)).upper()
                    if isinstance(key, ast.Constant) and is_multimodal:
                        yield key.value


def write_wordings() -> None:
    """Which vLLM releases have a wording (in any file, since code moves) or an architecture."""

    def messages(package: str, version: str) -> str:
        sites = sites_in(unpacked(package, version), surveyed_only=package != "vllm")
        return "\n".join(known.plain(site.message.replace("{}", "7")) for site in sites)

    by_release = {version: messages("vllm", version) for version in RELEASES["vllm"]}
    foreign = "\n".join(messages("transformers", each) for each in RELEASES["transformers"])
    telling = {}
    for wording in (wording for entry in known.entries() for wording in entry.says):
        having = [version for version, among in by_release.items() if known.search(wording, among)]
        is_vllms_own = len(wording) >= _SHORTEST_TELLING and not known.search(wording, foreign)
        if is_vllms_own and 0 < len(having) < len(by_release):
            telling[wording] = having
    architectures = defaultdict(list)
    for version in by_release:
        for name in registered(unpacked("vllm", version)):
            architectures[name].append(version)
    table = {"surveyed": list(by_release), "wordings": telling, "architectures": architectures}
    one_row_a_line = json.dumps(table).replace("], ", "],\n")
    (known.FOLDER / "releases.json").write_text(one_row_a_line + "\n")


if __name__ == "__main__":
    write_sites()
    write_wordings()

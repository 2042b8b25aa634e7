"""Record what each vLLM release checks after its parser, from the source in its wheel.

    python scripts/record_names.py [RELEASE ...]

Without a release it records all. The wheels' Python files are parsed, and never imported.
The script writes mmlab/facts/release_facts.json; see mmlab/core/release_facts.py for its tables.
"""

import ast
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from wheel_source import unpacked

from mmlab.core.facts import FOLDER, read_facts
from mmlab.core.release_facts import fact
from mmlab.core.release_facts import names_in as recorded_names
from mmlab.core.releases import RELEASES, Release

BOUNDS = ("ge", "gt", "le", "lt")
# Where a release may keep the registries of names that it looks up late.
REGISTRIES = {
    "tool_call_parser": ("_TOOL_PARSERS_TO_REGISTER",),
    "reasoning_parser": ("_REASONING_PARSERS_TO_REGISTER",),
    "quantization": ("QuantizationMethods", "QUANTIZATION_METHODS"),
    "load_format": ("_LOAD_FORMAT_TO_MODEL_LOADER", "LoadFormat"),
    "tokenizer_mode": ("TokenizerMode", "_VLLM_TOKENIZERS"),
    "config_format": ("ConfigFormat",),
    "kv_cache_dtype": ("CacheDType",),
    "model_impl": ("ModelImpl",),
    "distributed_executor_backend": ("DistributedExecutorBackend",),
    "attention_backend": ("AttentionBackendEnum", "_Backend"),
    "max_lora_rank": ("possible_max_ranks", "MaxLoRARanks"),
    "guided_decoding_backend": ("GuidedDecodingBackend",),
    "compilation_config.cudagraph_mode": ("CUDAGraphMode",),
    "structured_outputs_config.backend": ("StructuredOutputsBackend",),
    "speculative_config.method": ("SpeculativeMethod",),
}
DECORATORS = {"tool_call_parser": "ToolParser", "reasoning_parser": "ReasoningParser"}
DEFINING_FILES = (
    "config.py",
    "config/*.py",
    "engine/arg_utils.py",
    "**/tool_parsers/__init__.py",
    "reasoning/__init__.py",
    "tokenizers/registry.py",
    "transformers_utils/config.py",
    "model_executor/model_loader/__init__.py",
    "model_executor/layers/quantization/__init__.py",
    "platforms/interface.py",
    "**/attention/backends/registry.py",
)
CHECKING_FILES = (
    "config.py",
    "config/*.py",
    "engine/arg_utils.py",
    "entrypoints/**/*.py",
    "platforms/cuda.py",
    "model_executor/layers/quantization/fp8.py",
    "model_executor/models/config.py",
    "v1/**/*.py",
)
INTERFACES = {"SupportsLoRA": "lora", "SupportsPP": "pipeline"}


def files(package: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(package.glob(pattern))]


def parse(path: Path) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
        return ast.parse(path.read_bytes())


def definitions_in(paths: Iterable[Path]) -> dict[str, ast.AST]:
    """Return the classes and assigned values of some files by name. The first of a name wins."""
    definitions: dict[str, ast.AST] = {}
    for node in (node for path in paths for node in ast.walk(parse(path))):
        match node:
            case ast.ClassDef(name=name):
                definitions.setdefault(name, node)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value and not isinstance(value, ast.Name | ast.Constant):  # X = Any
                    definitions.setdefault(name, value)
    return definitions


def names_in(node: ast.AST | None, definitions: dict[str, ast.AST]) -> list[str]:
    """Return the values of a Literal, a sequence or an enum, or the keys of a dict."""
    match node:
        case ast.Constant(value=str() | int() as value):
            return [str(value)]
        case ast.Name(id=name):
            return names_in(definitions.get(name), definitions)
        case ast.Subscript(slice=inner):
            return names_in(inner, definitions)
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Dict(keys=items):
            return [name for item in items for name in names_in(item, definitions)]
        case ast.BinOp(left=left, right=right):
            return names_in(left, definitions) + names_in(right, definitions)
        case ast.ClassDef(bases=bases, body=body) if any("Enum" in ast.unparse(b) for b in bases):
            members = [member for member in body if isinstance(member, ast.Assign)]
            if "str" in map(ast.unparse, bases):
                return [name for member in members for name in names_in(member.value, {})]
            return [ast.unparse(member.targets[0]) for member in members]
    return []


def registered_names(package: Path, definitions: dict[str, ast.AST]) -> dict[str, list[str]]:
    """Return the names that a flag takes, for the flags whose parser takes any text."""
    names = defaultdict(set)
    for flag, registries in REGISTRIES.items():
        for registry in registries:
            names[flag].update(names_in(definitions.get(registry), definitions))
    for path in files(package, ("**/tool_parsers/*.py", "**/reasoning*/*.py")):
        for flag, kind in DECORATORS.items():
            decorator = rf"(?m)^@{kind}Manager\.register_module\(([^)]*)\)"
            for arguments in re.findall(decorator, path.read_text()):
                names[flag].update(re.findall(r'"([^"]+)"', arguments))
    return {flag: sorted(values) for flag, values in names.items() if values}


def fields_of(config: ast.AST | None) -> dict[str, ast.AnnAssign]:
    body = config.body if isinstance(config, ast.ClassDef) else []
    return {ast.unparse(node.target): node for node in body if isinstance(node, ast.AnnAssign)}


def bounds_of(field: ast.AnnAssign | None) -> dict[str, float]:
    """Return the bounds that pydantic's Field(...) puts on a number."""
    keywords = field.value.keywords if field and isinstance(field.value, ast.Call) else []
    return {
        str(keyword.arg): keyword.value.value
        if isinstance(keyword.value, ast.Constant)
        else -keyword.value.operand.value
        for keyword in keywords
        if keyword.arg in BOUNDS and isinstance(keyword.value, ast.Constant | ast.UnaryOp)
    }


def config_field(argument: ast.AnnAssign, definitions: dict[str, ast.AST]) -> ast.AnnAssign | None:
    """Return the config's field from which an engine argument takes its default."""
    match argument.value:
        case ast.Attribute(ast.Name(config), name):
            return fields_of(definitions.get(config)).get(name)
        case ast.Call(ast.Name("get_field"), [ast.Name(config), ast.Constant(name)]):
            return fields_of(definitions.get(config)).get(name)
    return None


def engine_bounds(definitions: dict[str, ast.AST]) -> Iterator[tuple[str, dict[str, float]]]:
    configs = [fields_of(node) for name, node in definitions.items() if name.endswith("Config")]
    for flag, argument in fields_of(definitions["EngineArgs"]).items():
        if flag.startswith("_"):
            continue
        same_name = next((fields[flag] for fields in configs if flag in fields), None)
        if bounds := bounds_of(config_field(argument, definitions) or same_name):
            yield flag, bounds


def config_keys(package: Path, definitions: dict[str, ast.AST]) -> Iterator[tuple[str, str]]:
    """Yield each key of the flags that take a config as JSON, and "*" where others are ignored."""
    utilities = package / "config" / "utils.py"
    forbids_others = utilities.exists() and 'extra="forbid"' in utilities.read_text()
    for flag in ("compilation", "speculative", "structured_outputs", "attention"):
        if config := definitions.get(f"{flag.title().replace('_', '')}Config"):
            keys = [key for key in fields_of(config) if not key.startswith("_")]
            yield from ((f"{flag}_config", key) for key in keys + ["*"] * (not forbids_others))


def variable_type(reader: ast.AST) -> str | list[str]:
    """Return "int", "float", the choices or "text": what a variable's reader does not fail on."""
    match reader:
        case ast.Call(ast.Name("env_with_choices"), [_, _, ast.List() as choices], []):
            return names_in(choices, {})
    calls = [node.func for node in ast.walk(reader) if isinstance(node, ast.Call)]
    called = {function.id for function in calls if isinstance(function, ast.Name)}
    if " in (" in ast.unparse(reader):  # it takes words such as "true"
        return "text"
    if called & {"int", "maybe_convert_int", "maybe_convert_bool"}:
        return "int"
    return "float" if "float" in called else "text"


def variables(package: Path) -> dict[str, Any]:
    definitions = definitions_in([package / "envs.py"])
    readers = definitions["environment_variables"]
    known = {
        name.value: variable_type(reader)
        for name, reader in zip(readers.keys, readers.values, strict=True)
        if name.value.startswith("VLLM_")
    }
    removed = names_in(definitions.get("removed_environment_variables"), {})
    return known | dict.fromkeys(removed, "refused")


def returned(config: ast.ClassDef, method: str) -> ast.expr | None:
    """Return what a method returns, if that is all that it does."""
    for node in config.body:
        if isinstance(node, ast.FunctionDef) and node.name == method:
            results = [inner.value for inner in ast.walk(node) if isinstance(inner, ast.Return)]
            return results[0] if len(results) == 1 else None
    return None


def quantization_needs(package: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the compute capability and the dtypes that the common methods ask for."""
    folder = "model_executor/layers/quantization"
    patterns = ("__init__", "*awq*", "*gptq*", "fp8", "bitsandbytes", "modelopt")
    definitions = definitions_in(files(package, [f"{folder}/{name}.py" for name in patterns]))
    methods = definitions["method_to_config"]
    for method, config_name in zip(methods.keys, methods.values, strict=True):
        if isinstance(config := definitions.get(ast.unparse(config_name)), ast.ClassDef):
            capability = returned(config, "get_min_capability")
            dtypes = returned(config, "get_supported_act_dtypes")
            if isinstance(capability, ast.Constant) and isinstance(dtypes, ast.List):
                names = [ast.unparse(dtype).removeprefix("torch.") for dtype in dtypes.elts]
                names = sorted(name.replace("half", "float16") for name in names)
                yield method.value, {"capability": capability.value, "dtypes": names}


def architectures(package: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each multimodal or Gemma architecture, with the features that its class declares."""
    bases = defaultdict(list)
    for path in files(package, ("model_executor/models/*.py", "models/**/*.py")):
        for name, listed in re.findall(r"(?m)^class (\w+)\(([^:]*?)\):", path.read_text()):
            bases[name] += re.findall(r"\w+", re.sub(r"#.*", "", listed))

    @cache
    def ancestors(name: str) -> frozenset[str]:
        parents = set(bases[name]) - {name}
        return frozenset(parents).union(*map(ancestors, parents))

    registry = definitions_in([package / "model_executor" / "models" / "registry.py"])
    for table in (
        "_TEXT_GENERATION_MODELS",
        "_MULTIMODAL_MODELS",
        "_TRANSFORMERS_SUPPORTED_MODELS",
    ):
        models = registry.get(table, ast.Dict([], []))
        for name, place in zip(models.keys, models.values, strict=True):
            model_class = names_in(place, {})[-1] if name else ""
            # A text model that has moved to the transformers backend is not a new one.
            is_multimodal = "MULTIMODAL" in (table + model_class).upper()
            if name and (is_multimodal or name.value.startswith("Gemma")):
                inherited = ancestors(model_class)
                yield name.value, [kind for base, kind in INTERFACES.items() if base in inherited]
    for name in names_in(registry.get("_PREVIOUSLY_SUPPORTED_MODELS"), {}):
        yield name, ["refused"]


def cited_errors() -> set[str]:
    """Return vLLM's messages that mmlab's rules cite. A rule holds where its message is found."""
    rules = read_facts("flag_rules.toml")
    kinds = ("needs", "excludes", "at_most", "cited")
    return {rule["error"] for kind in kinds for rule in rules[kind] if "error" in rule}


def errors_in(package: Path) -> list[str]:
    source = "\n".join(path.read_text() for path in files(package, CHECKING_FILES))
    joined = re.sub(r"""["']\s*\\?\n\s*f?["']""", "", source)  # strings that go on in the next line
    return [error for error in cited_errors() if error in joined]


def transformers_range(package: Path) -> str:
    (vllm,) = distributions(name="vllm", path=[str(package.parent)])
    lines = (re.fullmatch(r"transformers ?([<>=!].*)", line) for line in vllm.requires or ())
    return next(line[1] for line in lines if line)


def facts_of(package: Path) -> dict[tuple[str, str], Any]:
    """Return one release's facts, by table and name."""
    definitions = definitions_in(files(package, DEFINING_FILES))
    facts: dict[tuple[str, str], Any] = {("requires", "transformers"): transformers_range(package)}
    for flag, names in registered_names(package, definitions).items():
        facts |= {(f"names {flag}", name): True for name in names}
    facts |= {(f"keys {flag}", key): True for flag, key in config_keys(package, definitions)}
    facts |= {("bounds", flag): bounds for flag, bounds in engine_bounds(definitions)}
    facts |= {("variables", name): kind for name, kind in variables(package).items()}
    facts |= {("quantization", method): needs for method, needs in quantization_needs(package)}
    facts |= {("architectures", name): features for name, features in architectures(package)}
    return facts | {("errors", error): True for error in errors_in(package)}


def write_table(by_release: dict[str, dict[tuple[str, str], Any]]) -> None:
    """Write each fact once, with the releases in which it changes. null means that it is gone."""
    tables: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    before: dict[tuple[str, str], Any] = {}
    for release, facts in by_release.items():
        for table, name in sorted(before.keys() | facts.keys()):
            if facts.get((table, name)) != before.get((table, name)):
                tables[table][name][release] = facts.get((table, name))
        before = facts
    blocks = []
    for table, names in sorted(tables.items()):
        rows = [f"{json.dumps(name)}:{compact(changes)}" for name, changes in sorted(names.items())]
        blocks.append(f'"{table}":{{\n' + ",\n".join(rows) + "\n}")
    (FOLDER / "release_facts.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def recorded_facts(release: Release) -> dict[tuple[str, str], Any]:
    """Return one release's facts as the file has them."""
    return {
        (table, name): fact(table, name, release)
        for table in read_facts("release_facts.json")
        for name in recorded_names(table, release)
    }


def main(asked: list[str]) -> None:
    by_release = {
        release.name: facts_of(unpacked("vllm", release.name))
        if release.name in asked or not asked
        else recorded_facts(release)
        for release in RELEASES
    }
    write_table(by_release)


if __name__ == "__main__":
    main(sys.argv[1:])

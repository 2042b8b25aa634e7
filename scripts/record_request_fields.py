"""Record what each vLLM release accepts in a request, into mmlab/facts/request_fields.json.

    python scripts/record_request_fields.py [RELEASE ...]

Without a release it records all. The wheels' files are parsed, and never imported. Each release's
row holds only what differs from the release before it, with null for what is gone. The keywords
of the OpenAI SDK are those of the installed `openai` package.
"""

import ast
import inspect
import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import openai
from openai.resources import Completions
from openai.resources.chat import Completions as ChatCompletions
from wheel_source import unpacked

from mmlab.core.facts import FOLDER
from mmlab.core.releases import RELEASES
from mmlab.simulate.request.api import request_api

Schema = list[dict[str, Any]]  # the alternatives of a union, as simulate/request/api.py reads them

SIMPLE_TYPES = {"int", "float", "bool", "str"}
CONSTRAINTS = {"ge", "le", "min_length", "max_length"}
ANY: Schema = [{"type": "any"}]
NULL: Schema = [{"type": "null"}]
LIMITS = (
    "VLLM_MAX_N_SEQUENCES",
    "VLLM_MAX_STOP_STRINGS",
    "VLLM_MAX_STOP_TOKEN_IDS",
    "VLLM_MAX_NUM_BAD_WORDS",
)
# A rule holds for a release whose source matches its pattern, which is mostly an error message.
RULES = {
    "chat_template_needs_trust": "--trust-request-chat-template is not set",
    "forced_tool_needs_parser": r"tool_choice=.*} ?.? requires",
    "refuses_boolean_count": r"isinstance\(field_value, bool\)|def validate_integer_input",
    "refuses_empty_prompt": "Either prompt or prompt_embeds must be provided and non-empty",
    "refuses_long_truncation": (
        r"Please request a smaller truncation size"
        r"|_validate_truncation_size\(\s*self\.model_config\.max_model_len"  # in the engine
    ),
    "refuses_no_constraint": "You must use one kind of structured outputs constraint",
    "refuses_null_tool_choice": 'if "tool_choice" in data:',
    "refuses_suffix": "suffix is not currently supported",
    "restricts_cache_salt": "'cache_salt' must be at most 128 characters",
}
FRONT_END = ("entrypoints", "renderers")


class Definition(NamedTuple):
    node: ast.AST  # a class, or the value that is assigned to a name
    file: Path


@cache
def parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_text())


def imported_file(statement: ast.ImportFrom, file: Path) -> Path | None:
    """Return the file that a statement imports from, or None if it is not one of vLLM's."""
    package = next(folder for folder in file.parents if (folder / "envs.py").exists())
    start = file.parents[statement.level - 1] if statement.level else package.parent
    module = start.joinpath(*(statement.module or "").split("."))
    candidates = (module.with_suffix(".py"), module / "__init__.py")
    return next((candidate for candidate in candidates if candidate.exists()), None)


def defined_in(file: Path, name: str) -> Definition | None:
    """Return the definition of a module's global name, following imports within vLLM."""
    for statement in parsed(file).body:
        match statement:
            case ast.ClassDef() if statement.name == name:
                return Definition(statement, file)
            case ast.Assign(targets=[ast.Name(target)]) | ast.AnnAssign(target=ast.Name(target)):
                if target == name and statement.value:
                    return Definition(statement.value, file)
            case ast.ImportFrom() if name in (alias.name for alias in statement.names):
                source = imported_file(statement, file)
                return defined_in(source, name) if source else None
    return None


def constant(node: ast.AST, file: Path) -> int | None:
    """Return the value of an integer expression, or None if only a run gives it."""
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name) if definition := defined_in(file, name):
            return constant(*definition)
        case ast.Attribute(ast.Name("_LONG_INFO"), bound):
            return 2**63 - 1 if bound == "max" else -(2**63)
        case ast.UnaryOp(ast.USub(), operand):
            return -constant(operand, file)
        case ast.BinOp(left, ast.Pow(), right):
            return constant(left, file) ** constant(right, file)
        case ast.BinOp(left, ast.Sub(), right):
            return constant(left, file) - constant(right, file)
    return None


def field_keywords(node: ast.AST | None) -> dict[str, ast.expr]:
    """Return the keywords of pydantic's Field(...), and none for any other node."""
    match node:
        case ast.Call(ast.Name("Field"), arguments, keywords):
            positional = {"default": arguments[0]} if arguments else {}
            return positional | {keyword.arg: keyword.value for keyword in keywords}
    return {}


def constrained(schema: Schema, node: ast.AST | None, file: Path) -> Schema:
    keywords = field_keywords(node)
    bounds = {name: constant(keywords[name], file) for name in keywords if name in CONSTRAINTS}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    return [option if option in NULL else option | bounds for option in schema]


def union(schemas: Iterator[Schema]) -> Schema:
    options = [option for schema in schemas for option in schema]
    values = [value for option in options for value in option.get("values", ())]
    literal = [{"type": "literal", "values": values}] if values else []
    return literal + [option for option in options if option["type"] != "literal"]


def generic_schema(name: str, arguments: list[ast.expr], file: Path) -> Schema:
    match name:
        case "Union":
            return union(schema_of(argument, file) for argument in arguments)
        case "Optional":
            return schema_of(arguments[0], file) + NULL
        case "Literal":
            return [{"type": "literal", "values": list(map(ast.literal_eval, arguments))}]
        case "list" | "dict":
            return [{"type": name, "items": schema_of(arguments[-1], file)}]
        case "Annotated":
            schema = constrained(schema_of(arguments[0], file), arguments[1], file)
            # vLLM's own validators turn null into the default.
            takes_null = "BeforeValidator" in ast.unparse(arguments[1]) and NULL[0] not in schema
            return schema + NULL if takes_null else schema
    return ANY


def schema_of(node: ast.AST, file: Path) -> Schema:
    """Return the schema of a type annotation."""
    match node:
        case ast.Constant(None):
            return NULL
        case ast.Name(name) if name in SIMPLE_TYPES:
            return [{"type": name}]
        case ast.Name("dict"):
            return [{"type": "dict", "items": ANY}]
        case ast.Name("BaseModel"):  # JSON never becomes one
            return []
        case ast.Name(name) if name != "ChatCompletionMessageParam":
            definition = defined_in(file, name)
            return schema_of(*definition) if definition else ANY
        case ast.BinOp(left, ast.BitOr(), right):
            return union(schema_of(side, file) for side in (left, right))
        case ast.Subscript(ast.Name(name), inner):
            arguments = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return generic_schema(name, arguments, file)
        case ast.ClassDef():
            return [object_schema(Definition(node, file))]
    return ANY


def declared_fields(definition: Definition) -> Iterator[tuple[ast.AnnAssign, Path]]:
    """Yield a class's public fields, with those that it inherits."""
    for base in definition.node.bases:
        if parent := defined_in(definition.file, ast.unparse(base)):
            yield from declared_fields(parent)
    for statement in definition.node.body:
        is_public = isinstance(statement, ast.AnnAssign) and statement.target.id[0] != "_"
        if is_public and "ClassVar" not in ast.unparse(statement.annotation):
            yield statement, definition.file


def object_schema(definition: Definition) -> dict[str, Any]:
    fields, required = {}, []
    for statement, file in declared_fields(definition):
        keywords = field_keywords(statement.value)
        name = keywords["alias"].value if "alias" in keywords else statement.target.id
        fields[name] = constrained(schema_of(statement.annotation, file), statement.value, file)
        lacks_default = keywords and keywords.keys().isdisjoint(("default", "default_factory"))
        if statement.value is None or lacks_default:
            required.append(name)
    return {"type": "object", "fields": fields, "required": required}


def method_keywords(definition: Definition, name: str) -> list[str]:
    methods = [node for node in definition.node.body if getattr(node, "name", "") == name]
    arguments = methods[-1].args  # the others are overloads
    return [argument.arg for argument in arguments.args[1:] + arguments.kwonlyargs]


def record(package: Path) -> dict[str, dict[str, Any]]:
    """Return each table of one release. A table that is only a set has the value 1."""
    files = [file for folder in (*FRONT_END, "inputs") for file in (package / folder).rglob("*.py")]
    files += [
        package / name for name in ("sampling_params.py", "envs.py", "v1/engine/async_llm.py")
    ]
    sources = {file: file.read_text() for file in sorted(files)}

    def find(name: str) -> Definition:
        pattern = re.compile(rf"^(class {name}[(:]|{name}[: ].*=|{name}: dict\[)", re.MULTILINE)
        return defined_in(next(file for file in sources if pattern.search(sources[file])), name)

    def field_names(*classes: str) -> list[str]:
        return [field.target.id for name in classes for field, _ in declared_fields(find(name))]

    everything = "\n".join(sources.values())
    names = {
        "sampling_keywords": field_names("SamplingParams"),
        "prompt_keys": field_names("TextPrompt", "TokensPrompt"),
        "chat_keywords": method_keywords(find("LLM"), "chat"),
        "generate_keywords": method_keywords(find("LLM"), "generate"),
        "part_types": [key.value for key in find("MM_PARSER_MAP").node.keys],
        "routes": re.findall(r'@router\.post\(\s*"(/[^"]*)"', everything),
        "rules": [rule for rule, message in RULES.items() if re.search(message, everything)],
    }
    variables = dict(re.findall(r"(?m)^    (\w+): int = (\d+)$", sources[package / "envs.py"]))
    return {
        "chat_fields": object_schema(find("ChatCompletionRequest"))["fields"],
        "completion_fields": object_schema(find("CompletionRequest"))["fields"],
        "limits": {name: int(variables[name]) for name in LIMITS if name in variables},
    } | {table: dict.fromkeys(sorted(entries), 1) for table, entries in names.items()}


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    gone = {name: None for name in before if name not in after}
    return gone | {name: value for name, value in after.items() if before.get(name) != value}


def sdk_keywords() -> dict[str, Any]:
    def keywords(*methods: Any) -> list[str]:
        names = {name for method in methods for name in inspect.signature(method).parameters}
        return sorted(names - {"self"})

    return {
        "version": openai.__version__,
        "chat": keywords(ChatCompletions.create, ChatCompletions.parse, ChatCompletions.stream),
        "completion": keywords(Completions.create),
    }


def main(asked: list[str]) -> None:
    rows, last = [], {}
    for release in RELEASES:
        if release.name in asked or not asked:
            tables = record(unpacked("vllm", release.name))
        else:
            tables = request_api(release)._asdict()
        row = {name: changes(last.get(name, {}), table) for name, table in tables.items()}
        row = {name: changed for name, changed in row.items() if changed}
        rows.append(f'"{release.name}":{json.dumps(row, separators=(",", ":"))}')
        last = tables
        parsed.cache_clear()
    sdk, releases = json.dumps(sdk_keywords(), separators=(",", ":")), ",\n".join(rows)
    text = f'{{"openai":{sdk},\n"releases":{{\n{releases}\n}}}}\n'
    (FOLDER / "request_fields.json").write_text(text)


if __name__ == "__main__":
    main(sys.argv[1:])

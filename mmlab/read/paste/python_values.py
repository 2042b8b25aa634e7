"""The values in a pasted script, and what operators and common library calls do with them."""

import ast
import contextlib
import operator
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mmlab.core import limits
from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.read.text import parse_value
from mmlab.read.unknown import UNKNOWN, unknown

Size = tuple[int, int]
_NOT_KNOWN = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
_LONGEST_RANGE = 100_000
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.BitOr: operator.or_,
}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_PURE: dict[str, Callable[..., Any]] = {
    "int": int,
    "float": float,
    "bool": bool,
    "len": len,
    "min": min,
    "max": max,
    "list": list,
    "tuple": tuple,
    "range": lambda *ends: list(range(*ends)[:_LONGEST_RANGE]),
    "enumerate": lambda items, start=0: list(enumerate(items, start)),
    "zip": lambda *lists: list(zip(*lists, strict=False)),
    "dedent": textwrap.dedent,
}
_METHODS = {
    str: ("strip", "lstrip", "rstrip", "lower", "upper", "split", "startswith", "endswith"),
    list: ("append", "extend", "insert", "pop", "copy", "reverse", "clear"),
    dict: ("get", "items", "keys", "values", "update", "setdefault", "pop", "copy"),
}
_PASS_THROUGH = ("tqdm", "deepcopy", "copy", "asdict", "vars")
_ARRAYS = ("zeros", "ones", "full", "empty", "randint", "integers", "rand", "random")
_ENCODERS = re.compile(
    r"(?i)encode|decode|base64|bytesio|getvalue|^read$|^open$|convert|^copy$"
    r"|astype|fromarray|^(?:as)?array$|uint8|tobytes|to_rgb|data_ur[il]"
)


@dataclass(eq=False)
class Opaque:
    """A module, a call's result or anything else whose value is not in the script."""

    source: str  # what the script calls it
    path: str = ""  # the dotted name by which it was reached: client.chat.completions.create
    arguments: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    owner: "Opaque | None" = None  # whose attribute it is, or whose method made it
    size: Size | None = None  # of the picture that it is, or encodes

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def __str__(self) -> str:
        return unknown("{}x{}".format(*self.size) if self.size else self.source)

    __repr__ = __str__


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Any
    receiver: Opaque | None = None
    is_called: bool = False


class Json(str):
    """What json.dumps returns, with the value that it stands for."""

    value: Any


class Budget:
    """Limits the time and memory that a few lines of loops or doubling can take."""

    def __init__(self) -> None:
        self._steps = self._size = 0

    def spend(self, steps: int = 1, size: int = 0) -> None:
        self._steps += steps
        self._size += size
        if self._steps > limits.SCRIPT_STEPS or self._size > limits.EXPANDED_CHARS:
            raise MmlabError(say("paste.script-too-busy"))

    def plain(self, value: Any, depth: int = 0) -> Any:
        """Return a copy in which each opaque value is a marked unknown."""
        self.spend(size=len(value) if isinstance(value, str) else 0)
        if depth > limits.NESTING:
            raise MmlabError(say("read.too-deep", levels=limits.NESTING))
        if isinstance(value, dict):
            return {str(key): self.plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.plain(item, depth + 1) for item in value]
        if isinstance(value, Opaque):
            return value.name if value.path.startswith("torch.") else str(value)  # a dtype's name
        return unknown("a function") if isinstance(value, Function) else value

    def text(self, value: Any) -> str:
        return str(self.plain(value))


def _as_size(value: Any) -> Size | None:
    if isinstance(value, (list, tuple)) and len(value) == 2:
        width, height = value
        if type(width) is int and type(height) is int:
            return width, height
    return None


def is_known(value: Any) -> bool:
    return not isinstance(value, Opaque) and not (isinstance(value, str) and UNKNOWN.search(value))


def _formatted(template: str, fields: str, values: Any, budget: Budget) -> str:
    """Replace each match of `fields` by its value, ignoring widths and precisions."""
    numbers = iter(range(len(template)))

    def filled(slot: re.Match[str]) -> str:
        if slot[0] in ("{{", "}}", "%%"):
            return slot[0][0]
        key = slot[1] or next(numbers)
        return budget.text(values[int(key) if str(key).isdigit() else key])

    return re.sub(fields, filled, template)


def apply_operator(kind: type, left: Any, right: Any, budget: Budget) -> Any:
    """Return the result, or NotImplemented (here and below) where it cannot be known."""
    if kind is ast.Add and (isinstance(left, str) or isinstance(right, str)):
        return budget.text(left) + budget.text(right)
    if kind is ast.Add and {type(left), type(right)} == {list, Opaque}:
        left, right = ([side] if isinstance(side, Opaque) else side for side in (left, right))
    with contextlib.suppress(*_NOT_KNOWN):
        if kind is ast.Mod and isinstance(left, str):
            items = dict(enumerate(right if isinstance(right, tuple) else [right]))
            values = right if isinstance(right, dict) else items
            return _formatted(left, r"%%|%(?:\((\w+)\))?[\d.]*[sdrf]", values, budget)
        numbers = [side for side in (left, right) if isinstance(side, (int, float))]
        sizes = [len(side) for side in (left, right) if isinstance(side, (str, list, tuple, dict))]
        is_huge = any(abs(number) > 2**64 for number in numbers)
        if is_huge or (kind in (ast.Pow, ast.LShift) and abs(right) > 64):
            return NotImplemented
        budget.spend(size=sum(sizes) * max(1, int(numbers[0]) if numbers else 1))
        return _ARITHMETIC[kind](left, right)
    return NotImplemented


def call_method(owner: Any, name: str, arguments: list[Any], keywords: Any, budget: Budget) -> Any:
    """Return the result of a method of a string, a list or a dict."""
    with contextlib.suppress(*_NOT_KNOWN):
        if isinstance(owner, str) and name in ("encode", "decode"):
            return owner
        if isinstance(owner, str) and name == "format":
            values = dict(enumerate(arguments)) | keywords
            return _formatted(owner, r"\{\{|\}\}|\{(\w*)(?:[:!][^{}]*)?\}", values, budget)
        if isinstance(owner, str) and name == "join":
            texts = [budget.text(item) for item in arguments[0]]
            budget.spend(size=len(owner) * len(texts))
            return owner.join(texts)
        if isinstance(owner, str) and name == "replace":
            old, new = arguments[0], budget.text(arguments[1])
            budget.spend(size=len(owner) + owner.count(old) * len(new))
            return owner.replace(old, new, *arguments[2:])
        if isinstance(owner, list) and name == "extend" and isinstance(arguments[0], Opaque):
            name = "append"  # it stands for any number of items
        if any(isinstance(owner, kind) and name in names for kind, names in _METHODS.items()):
            copied = arguments[0] if name in ("extend", "update") and arguments else owner
            budget.spend(size=0 if name in ("append", "get") else len(copied))
            result = getattr(owner, name)(*arguments, **keywords)
            return list(result) if name in ("items", "keys", "values") else result
    return NotImplemented


def call_function(name: str, arguments: list[Any], keywords: dict[str, Any], budget: Budget) -> Any:
    """Return the result of a built-in or of a library's function that has no side effect."""
    first = arguments[0] if arguments else None
    with contextlib.suppress(*_NOT_KNOWN):
        if name in _PASS_THROUGH and arguments:
            return first
        if name == "str" and arguments:
            return budget.text(first)
        if name == "dict":
            budget.spend(size=len(first or ()))
            return dict(*arguments, **keywords)
        if name == "dumps" and arguments:
            text = Json(budget.text(first))
            text.value = budget.plain(first)
            return text
        if name == "loads" and isinstance(first, str):
            budget.spend(size=len(first))
            with contextlib.suppress(MmlabError):
                return parse_value(first, "")
        if name in _PURE and all(map(is_known, arguments)):
            budget.spend(size=sum(len(item) for item in arguments if hasattr(item, "__len__")))
            result = _PURE[name](*arguments, **keywords)
            budget.spend(size=len(result) if isinstance(result, list) else 0)
            return result
    return NotImplemented


def picture_size(called: Opaque, arguments: list[Any], keywords: dict[str, Any]) -> Size | None:
    """Return the size of the picture that a call makes, or passes on in another form."""
    name, owner, given = called.name, called.owner, [*arguments, *keywords.values()]
    if name in ("new", "resize", "effect_noise"):
        return next(filter(None, map(_as_size, given)), None)
    if name in _ARRAYS:  # NumPy counts rows first
        shapes = [item for item in (*given, arguments) if isinstance(item, (tuple, list))]
        return next((_as_size(s[1::-1]) for s in shapes if len(s) == 3 and s[2] in (3, 4)), None)
    if owner and name == "save" and arguments and isinstance(arguments[0], Opaque):
        arguments[0].size = owner.size
    elif owner and name == "thumbnail":
        owner.size = None
    elif _ENCODERS.search(name):
        sizes = (value.size for value in (owner, *given) if isinstance(value, Opaque))
        return next(filter(None, sizes), None)
    return None

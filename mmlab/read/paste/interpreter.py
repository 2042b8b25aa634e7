"""Follows a Python script through its syntax tree without running it."""

import ast
import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmlab.read.paste.python_values import (
    COMPARISONS,
    Budget,
    Function,
    Opaque,
    apply_operator,
    call_function,
    call_method,
    is_known,
    picture_size,
)

Scope = ChainMap[str, Any]
_WORDS = {"true": True, "false": False, "null": None, "__name__": "__main__"}
_LONGEST_NAME = 60
_DEEPEST_CALL = 8
_LONGEST_LOOP = 1_001  # one more than the images that a request may have
_RESULT = "return"  # a name that no variable can have
_RUNNERS = ("submit", "to_thread", "run_in_executor")


class Expressions:
    """Evaluates expressions as far as the script itself tells their values."""

    def __init__(self, source: str) -> None:
        self.budget = Budget()
        self.unknown_loops: list[str] = []  # the collections that are being looped over
        self.uncounted: list[str] = []  # those from which a request's parts were made
        self._lines = source.encode(errors="replace").splitlines()

    def call(self, node: ast.Call, scope: Scope) -> Any:
        raise NotImplementedError

    def opaque(self, node: ast.expr, **details: Any) -> Opaque:
        """Return an unknown value, named by the expression's own text."""
        start = node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        text = self._lines[node.lineno - 1][start : min(end or 2**31, start + _LONGEST_NAME)]
        return Opaque(text.decode(errors="ignore"), **details)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                if isinstance(value, Opaque):
                    value.source = name
                scope[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                fits = isinstance(value, (list, tuple)) and len(value) == len(targets)
                for position, item in enumerate(targets):
                    self.assign(item, value[position] if fits else self.opaque(item), scope)
            case ast.Attribute(owner, name):
                if isinstance(holder := self.value(owner, scope), Opaque):
                    holder.attributes[name] = value
            case ast.Subscript(owner, index):
                holder, key = self.value(owner, scope), self.value(index, scope)
                with contextlib.suppress(TypeError, LookupError):
                    (holder.attributes if isinstance(holder, Opaque) else holder)[key] = value

    def items(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node, scope)
            is_spread = isinstance(node, ast.Starred) and isinstance(value, (list, tuple))
            self.budget.spend(size=len(value) if is_spread else 0)
            items += value if is_spread else [value]
        return items

    def spread(self, value: Any) -> dict[Any, Any]:
        """Return what ** gives. An unknown mapping stays, under the key "**"."""
        if isinstance(value, Opaque) and value.name.endswith(("EngineArgs", "SamplingParams")):
            return value.keywords | value.attributes
        self.budget.spend(size=len(value) if isinstance(value, dict) else 0)
        return value if isinstance(value, dict) else {"**": value}

    def iterate(self, node: ast.expr, scope: Scope) -> Sequence[Any]:
        """Return a collection's items. One opaque item stands for those of an unknown one."""
        value = self.value(node, scope)
        if isinstance(value, (list, tuple, dict)):
            self.budget.spend(size=len(value))
            return list(value)
        self.unknown_loops.append(self.opaque(node).source)
        return [self.opaque(node)]

    def _scopes(self, loops: Sequence[ast.comprehension], scope: Scope) -> Iterator[Scope]:
        if not loops:
            yield scope
            return
        for item in self.iterate(loops[0].iter, scope):
            self.budget.spend()
            self.assign(loops[0].target, item, scope)
            if all(self.truth(test, scope) is not False for test in loops[0].ifs):
                yield from self._scopes(loops[1:], scope)

    def _comprehension(self, item: ast.expr, loops: list[ast.comprehension], scope: Scope) -> Any:
        outer = len(self.unknown_loops)
        items = [self.value(item, inner) for inner in self._scopes(loops, scope.new_child())]
        if len(self.unknown_loops) > outer and items:
            self.note_uncounted(items[0])
        del self.unknown_loops[outer:]
        return items

    def note_uncounted(self, item: Any) -> None:
        """Note that a list got this item in a loop that may run any number of times."""
        is_part = isinstance(item, dict) and bool(item.keys() & {"type", "role"})
        if is_part or (isinstance(item, Opaque) and "Image" in item.path):
            self.uncounted += self.unknown_loops[-1:]

    def truth(self, node: ast.expr, scope: Scope) -> bool | None:
        value = self.value(node, scope)
        return bool(value) if is_known(value) else None

    def _attribute(self, node: ast.Attribute, scope: Scope) -> Any:
        owner, name = self.value(node.value, scope), node.attr
        if not isinstance(owner, Opaque):
            return self.opaque(node, path=name, arguments=[owner])
        if name in owner.attributes:
            member = owner.attributes[name]
            return replace(member, receiver=owner) if isinstance(member, Function) else member
        if owner.size and name in ("size", "width", "height"):
            return {"size": owner.size, "width": owner.size[0], "height": owner.size[1]}[name]
        if name in owner.keywords:  # a dataclass or a named tuple
            return owner.keywords[name]
        return self.opaque(node, path=f"{owner.path[-200:]}.{name}", owner=owner)

    def _dict(self, node: ast.Dict, scope: Scope) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                made |= self.spread(self.value(value, scope))
            else:
                name = self.value(key, scope)
                name = name if type(name) is int else self.budget.text(name)
                made[name] = self.value(value, scope)
        return made

    def _logic(self, node: ast.BoolOp, scope: Scope) -> Any:
        for operand in node.values:
            value = self.value(operand, scope)
            if not is_known(value) or bool(value) == isinstance(node.op, ast.Or):
                break
        return value

    def _comparison(self, node: ast.Compare, scope: Scope) -> Any:
        left, right = self.value(node.left, scope), self.value(node.comparators[0], scope)
        if len(node.ops) == 1 and is_known(left) and is_known(right):
            with contextlib.suppress(TypeError):
                sides = self.budget.plain(left), self.budget.plain(right)
                return COMPARISONS[type(node.ops[0])](*sides)
        return NotImplemented

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        """Return an expression's value, or NotImplemented if the script does not tell it."""
        match node:
            case ast.Constant(None | str() | int() | float() as value):
                return value
            case ast.Name(name):
                return scope.get(name, _WORDS.get(name, Opaque(name, name)))
            case ast.List(items) | ast.Set(items):
                return self.items(items, scope)
            case ast.Tuple(items):
                return tuple(self.items(items, scope))
            case ast.Dict():
                return self._dict(node, scope)
            case ast.JoinedStr(parts):
                return "".join(self.budget.text(self.value(part, scope)) for part in parts)
            case ast.FormattedValue(inner) | ast.Await(inner):
                return self.value(inner, scope)
            case ast.NamedExpr(target, inner):
                self.assign(target, self.value(inner, scope), scope)
                return scope[target.id]
            case ast.BinOp(left, kind, right):
                sides = self.value(left, scope), self.value(right, scope)
                return apply_operator(type(kind), *sides, self.budget)
            case ast.UnaryOp(ast.USub(), operand):
                return apply_operator(ast.Sub, 0, self.value(operand, scope), self.budget)
            case ast.UnaryOp(ast.Not(), operand):
                truth = self.truth(operand, scope)
                return NotImplemented if truth is None else not truth
            case ast.BoolOp():
                return self._logic(node, scope)
            case ast.Compare():
                return self._comparison(node, scope)
            case ast.IfExp(test, body, other) if (truth := self.truth(test, scope)) is not None:
                return self.value(body if truth else other, scope)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                return self._comprehension(item, loops, scope)
            case ast.Slice(lower, upper, step):
                ends = (lower, upper, step)
                return slice(*(self.value(end, scope) if end else None for end in ends))
            case ast.Subscript(owner, index):
                return self._item(self.value(owner, scope), self.value(index, scope))
            case ast.Attribute():
                return self._attribute(node, scope)
            case ast.Lambda():
                return Function(node, scope)
            case ast.Call():
                return self.call(node, scope)
        return NotImplemented

    def _item(self, holder: Any, key: Any) -> Any:
        with contextlib.suppress(TypeError, LookupError, ValueError):
            item = (holder.attributes if isinstance(holder, Opaque) else holder)[key]
            self.budget.spend(size=len(item) if isinstance(key, slice) else 0)
            return item if is_known(holder) or isinstance(holder, Opaque) else NotImplemented
        return NotImplemented

    def value(self, node: ast.expr, scope: Scope) -> Any:
        self.budget.spend()
        value = self._evaluate(node, scope)
        return self.opaque(node) if value is NotImplemented else value


class Script(Expressions):
    """Follows statements, and hands each call that leaves the script to a listener."""

    def __init__(self, source: str, listener: Callable[[Opaque], None]) -> None:
        super().__init__(source)
        self._listener = listener
        self._depth = 0
        self.functions: list[Function] = []
        self.environ = Opaque("os.environ", "os.environ")
        self.defaults: dict[str, Any] = {}  # taken for options and variables that were not set
        self._options: dict[str, Any] = {}
        self._saved_sizes: dict[str, Any] = {}  # of the pictures that it writes, by file name
        self.top: Scope = ChainMap()

    def invoke(self, function: Function, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Follow a call of one of the script's own functions, and return its result."""
        node, scope = function.node, function.scope.new_child()
        for defined in self.functions:
            if defined.node is node:
                defined.is_called = True
        if self._depth >= _DEEPEST_CALL:
            return NotImplemented
        positional = [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]
        named = [parameter.arg for parameter in node.args.kwonlyargs]
        defaults = [
            *zip(reversed(positional), reversed(node.args.defaults), strict=False),
            *zip(named, node.args.kw_defaults, strict=True),
        ]
        arguments = [function.receiver, *arguments] if function.receiver else arguments
        scope.update({name: Opaque(name, name) for name in (*positional, *named)})
        scope.update({name: self.value(given, function.scope) for name, given in defaults if given})
        scope.update(zip(positional, arguments, strict=False), **keywords)
        if node.args.vararg:
            scope[node.args.vararg.arg] = arguments[len(positional) :]
        if node.args.kwarg:
            scope[node.args.kwarg.arg] = {
                name: value for name, value in keywords.items() if name not in (*positional, *named)
            }
        self._depth += 1
        if isinstance(node, ast.Lambda):
            scope[_RESULT] = self.value(node.body, scope)
        else:
            self.run(node.body, scope)
        self._depth -= 1
        return scope.maps[0].get(_RESULT, NotImplemented)

    def _setting(self, called: Opaque, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Follow argparse and os.environ, whose values are taken at their defaults."""
        texts = [argument for argument in arguments if isinstance(argument, str)]
        if called.name == "add_argument" and texts:
            option = max(texts, key=len)
            name = str(keywords.get("dest") or option.lstrip("-").replace("-", "_"))
            is_switch = keywords.get("action") == "store_true"
            default = keywords.get("default", False if is_switch else None)
            if default is not None:
                self._options[name] = self.defaults[option] = default
        elif called.name == "parse_args":
            return Opaque("args", attributes=self._options)
        elif called.path.endswith(("getenv", "environ.get", "environ.setdefault")) and texts:
            if texts[0] not in self.environ.attributes and len(arguments) > 1:
                self.environ.attributes[texts[0]] = self.defaults[texts[0]] = arguments[1]
            return self.environ.attributes.get(texts[0], NotImplemented)
        return NotImplemented

    def _instance(
        self, node: ast.Call, kind: Opaque, arguments: list[Any], keywords: Any
    ) -> Opaque:
        """Return an object of a class that the script defines."""
        made = self.opaque(node, attributes=dict(kind.attributes), keywords=keywords)
        if isinstance(initialiser := made.attributes.get("__init__"), Function):
            self.invoke(replace(initialiser, receiver=made), arguments, keywords)
        return made

    def _library_call(
        self, node: ast.Call, called: Opaque, arguments: list[Any], keywords: Any
    ) -> Any:
        name, first = called.name, arguments[0] if arguments else None
        if name in _RUNNERS:
            for index, argument in enumerate(arguments):
                if isinstance(argument, Function):
                    return self.invoke(argument, arguments[index + 1 :], keywords)
        if called.owner is None and called.arguments:  # a method of a plain value
            if name == "append":
                self.note_uncounted(first)
            return call_method(called.arguments[0], name, arguments, keywords, self.budget)
        known = self._setting(called, arguments, keywords)
        if known is NotImplemented:
            known = call_function(name, arguments, keywords, self.budget)
        if known is not NotImplemented:
            return known
        size = picture_size(called, arguments, keywords)
        if isinstance(first, str) and name == "save" and called.owner:
            self._saved_sizes[first] = called.owner.size
        elif isinstance(first, str) and name in ("open", "Path"):
            size = self._saved_sizes.get(first)
        details = {"arguments": arguments, "keywords": keywords, "owner": called.owner or called}
        result = self.opaque(node, path=called.path, size=size, **details)
        self._listener(result)
        return result

    def call(self, node: ast.Call, scope: Scope) -> Any:
        called, arguments = self.value(node.func, scope), self.items(node.args, scope)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value, scope)
            given = {keyword.arg: value} if keyword.arg else self.spread(value)
            keywords |= {str(name): item for name, item in given.items()}
        if isinstance(called, Function):
            return self.invoke(called, arguments, keywords)
        if not isinstance(called, Opaque):
            return NotImplemented
        if called.attributes.get("is_class"):
            return self._instance(node, called, arguments, keywords)
        return self._library_call(node, called, arguments, keywords)

    def _both_branches(self, node: ast.If, scope: Scope) -> None:
        """Follow both branches. A name that they leave with two values becomes unknown."""
        sides = [scope.new_child(), scope.new_child()]
        self.run(node.body, sides[0])
        self.run(node.orelse, sides[1])
        for name in {*sides[0].maps[0], *sides[1].maps[0]}:
            values = [side[name] for side in sides if side.get(name) is not None] or [None]
            is_same = self.budget.plain(values[0]) == self.budget.plain(values[-1])
            is_call = all(isinstance(value, Opaque) for value in values)
            scope[name] = values[0] if is_same or is_call else Opaque(name)

    def _loop(self, node: ast.For | ast.AsyncFor, scope: Scope) -> str | None:
        outer, jump = len(self.unknown_loops), None
        for item in self.iterate(node.iter, scope)[:_LONGEST_LOOP]:
            self.assign(node.target, item, scope)
            if (jump := self.run(node.body, scope)) in (_RESULT, "break"):
                break
        del self.unknown_loops[outer:]
        return jump if jump == _RESULT else None

    def _define(self, node: ast.ClassDef, scope: Scope) -> None:
        members = scope.new_child()
        self.run(node.body, members)
        scope[node.name] = Opaque(node.name, attributes={**members.maps[0], "is_class": True})

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            name = alias.asname or alias.name
            scope[name] = Opaque(name, module + alias.name)
            if alias.name == "os":
                scope[name].attributes["environ"] = self.environ

    def _statement(self, node: ast.stmt, scope: Scope) -> str | None:
        match node:
            case ast.Assign(targets, value):
                result = self.value(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.value(value, scope), scope)
            case ast.AugAssign(target, kind, value):
                whole = ast.copy_location(ast.BinOp(target, kind, value), node)
                old, new = self.value(target, scope), self.value(whole, scope)
                if isinstance(old, list) and isinstance(new, list):  # += changes a list in place
                    old[:], new = new, old
                self.assign(target, new, scope)
            case ast.Expr(value):
                scope["_"] = self.value(value, scope)  # it may be a request that is never sent
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                scope[node.name] = Function(node, scope)
                self.budget.spend(len(self.functions))
                self.functions.append(scope[node.name])
            case ast.ClassDef():
                self._define(node, scope)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.If(test, body, other):
                if (truth := self.truth(test, scope)) is not None:
                    return self.run(body if truth else other, scope)
                self._both_branches(node, scope)
            case ast.For() | ast.AsyncFor():
                return self._loop(node, scope)
            case ast.While(_, body):
                return _RESULT if self.run(body, scope) == _RESULT else None
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    entered = self.value(item.context_expr, scope)
                    if item.optional_vars:
                        self.assign(item.optional_vars, entered, scope)
                return self.run(body, scope)
            case ast.Try(body, _, other, final):
                return self.run([*body, *other, *final], scope)
            case ast.Return(value):
                result = self.value(value, scope) if value else None
                earlier = scope.maps[0].get(_RESULT)  # from a branch that may have been taken
                differs = earlier is not None and not isinstance(result, Opaque)
                scope[_RESULT] = self.opaque(value) if differs and value else result
                return _RESULT
            case ast.Break() | ast.Continue():
                return type(node).__name__.lower()
        return None

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> str | None:
        """Follow a block, and return how it was left: "return", "break", "continue" or None."""
        for statement in statements:
            self.budget.spend()
            if jump := self._statement(statement, scope):
                return jump
        return None

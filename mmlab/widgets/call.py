"""One call of the public API. It is both run and shown as code, so the two cannot differ."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import mmlab
from mmlab.core.progress import Report, silent
from mmlab.core.secrets import Secrets, without_home
from mmlab.show.python_source import WIDTH, literal


@dataclass(frozen=True, repr=False)
class Named:
    """A value that has no literal, such as an engine, with the Python code that stands for it."""

    source: str
    value: Any
    imports: str = ""
    version: object = None  # changes when the file changes

    def __repr__(self) -> str:
        return self.source

    def run(self, progress: Report = silent) -> Any:
        return self.value

    def call(self, function: str, *positional: Any, **named: Any) -> "Call":
        """Return a call of one of this value's methods, without the keywords that are None."""
        given = {name: value for name, value in named.items() if value is not None}
        return Call(self, function, positional, given)


@dataclass(frozen=True, repr=False)
class Call:
    """An argument is a literal, a `Named`, another call, or a list or dict of those."""

    owner: Named
    function: str
    positional: tuple[Any, ...] = ()
    named: dict[str, Any] = field(default_factory=dict)

    def run(self, progress: Report = silent) -> Any:
        function = getattr(self.owner.value, self.function)
        named = value_of(self.named)
        if "progress" in inspect.signature(function).parameters:
            named["progress"] = progress
        return function(*map(value_of, self.positional), **named)

    def imports(self) -> list[str]:
        statements = set()
        for argument in (*self.positional, *self.named.values()):
            items = argument if isinstance(argument, list) else [argument]
            statements |= {item.imports for item in items if isinstance(item, Named)}
        return sorted(statements - {""})

    def __repr__(self) -> str:
        """Return the call as Python code, without keys and tokens."""
        secrets = Secrets(repr((self.positional, self.named)))
        arguments = [_source(value, secrets) for value in self.positional]
        arguments += [f"{name}={_source(value, secrets)}" for name, value in self.named.items()]
        line = f"{self.owner}.{self.function}({', '.join(arguments)})"
        if len(line) <= WIDTH:
            return line
        lines = "".join(f"    {argument},\n" for argument in arguments)
        return f"{self.owner}.{self.function}(\n{lines})"


def _hidden(value: Any, secrets: Secrets) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(item, secrets) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_hidden(item, secrets) for item in value)
    return secrets.hide(value) if isinstance(value, str) else value


def _source(value: Any, secrets: Secrets) -> str:
    code = literal(_hidden(value, secrets), indent=4)
    # A key may also be a list item of its own, after its flag.
    return without_home(code if isinstance(value, str) else secrets.hide(code))


def value_of(argument: Any) -> Any:
    """Return an argument's value, running any call in it."""
    if isinstance(argument, (Call, Named)):
        return argument.run()
    if isinstance(argument, list):
        return [value_of(item) for item in argument]
    if isinstance(argument, dict):
        return {key: value_of(item) for key, item in argument.items()}
    return argument


def api(function: str, *positional: Any, **named: Any) -> Call:
    """Return a call of the API: `api("budget", size, model)` is `mmlab.budget(size, model)`."""
    return Named("mmlab", mmlab).call(function, *positional, **named)

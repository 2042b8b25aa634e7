"""One call of the public API. It is both run and shown as code, so the two cannot differ."""

import inspect
import pprint
import textwrap
from dataclasses import dataclass, field
from typing import Any

import mmlab
from mmlab.core.deployment import FOR_PRINTING, Deployment
from mmlab.core.progress import Report, silent
from mmlab.core.secrets import Secrets, without_home

_WIDTH = 96


@dataclass(frozen=True, repr=False)
class Named:
    """A value that has no literal, such as an engine, and the Python that stands for it."""

    source: str
    value: Any
    imports: str = ""
    version: object = None  # tells a changed file from its earlier self

    def __repr__(self) -> str:
        return self.source

    def run(self, progress: Report = silent) -> Any:
        return self.value

    def call(self, function: str, *positional: Any, **named: Any) -> "Call":
        """Named arguments that are None are left out."""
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
        named = {name: value_of(each) for name, each in self.named.items()}
        if "progress" in inspect.signature(function).parameters:
            named["progress"] = progress
        return function(*map(value_of, self.positional), **named)

    def imports(self) -> list[str]:
        given = [*self.positional, *self.named.values()]
        listed = [item for each in given for item in (each if isinstance(each, list) else [each])]
        return sorted({each.imports for each in listed if isinstance(each, Named)} - {""})

    def __repr__(self) -> str:
        """Keys are removed before the lines are wrapped, which could part one from its flag."""
        secrets = Secrets(repr((self.positional, self.named)))
        arguments = [_spell(value, secrets) for value in self.positional]
        for name, value in self.named.items():
            arguments.append(f"{name}={_spell(value, secrets)}")
        line = f"{self.owner}.{self.function}({', '.join(arguments)})"
        if len(line) <= _WIDTH:
            return line
        lines = "".join(textwrap.indent(f"{each},\n", "    ") for each in arguments)
        return f"{self.owner}.{self.function}(\n{lines})"


def _hidden(value: Any, secrets: Secrets) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(item, secrets) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_hidden(item, secrets) for item in value)
    return secrets.hide(value) if isinstance(value, str) else value


def _spell(value: Any, secrets: Secrets) -> str:
    code = pprint.pformat(_hidden(value, secrets), width=_WIDTH - 5, sort_dicts=False)
    # A key may also be an item of its own, after its flag.
    return without_home(code if isinstance(value, str) else secrets.hide(code))


def value_of(argument: Any) -> Any:
    if isinstance(argument, (Call, Named)):
        return argument.run()
    if isinstance(argument, list):
        return [value_of(each) for each in argument]
    if isinstance(argument, dict):
        return {key: value_of(each) for key, each in argument.items()}
    return argument


def api(function: str, *positional: Any, **named: Any) -> Call:
    """`api("budget", size, model)` stands for `mmlab.budget(size, model)`."""
    return Named("mmlab", mmlab).call(function, *positional, **named)


def stated(deployment: Deployment) -> dict[str, Any]:
    """A deployment's settings that are not at their defaults, as arguments."""
    default = vars(Deployment(deployment.model))
    settings = {name: value for name, value in vars(deployment).items() if value != default[name]}
    return {name: value for name, value in settings.items() if name not in FOR_PRINTING}

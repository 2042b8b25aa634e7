"""The one place where data becomes English.

Every sentence in a result comes from a template in facts/messages/. The sentence keeps its template
and its values, so a report can tell mmlab's words from the user's without reading them.
"""

from collections.abc import Callable, Iterable
from typing import Any, Self

from mmlab.core.facts import read_facts


class Text(str):
    """A string that remembers the template and the values that it was made from.

    Templates are written for `str.format`. The format spec `capital`, as in "{step:capital}.",
    starts a nested text with a capital letter. String methods return a plain `str`.
    """

    template: str
    values: dict[str, Any]

    def __new__(cls, template: str, /, **values: Any) -> Self:
        text = super().__new__(cls, template.format_map(values))
        text.template, text.values = template, values
        return text

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.values

    def __format__(self, spec: str) -> str:
        return self[:1].upper() + self[1:] if spec == "capital" else super().__format__(spec)

    def map_values(self, change: Callable[[Any], Any]) -> "Text":
        """Return the same text with `change` applied to each value, in nested texts too."""
        values = {
            name: value.map_values(change) if isinstance(value, Text) else change(value)
            for name, value in self.values.items()
        }
        return Text(self.template, **values)


def say(key: str, /, **values: Any) -> Text:
    """Fill in a template. The key "scheduler.hang" is `hang` in facts/messages/scheduler.toml."""
    topic, _, name = key.partition(".")
    return Text(read_facts(f"messages/{topic}.toml")[name], **values)


def fixed(words: str) -> Text:
    """Return words from mmlab's own data, which have no slots, as a text."""
    return Text(words.replace("{", "{{").replace("}", "}}"))


def join(parts: Iterable[Any], separator: str = " ") -> Text:
    """Join texts or values as `str.join` does, leaving out empty strings and None."""
    kept = (part for part in parts if part not in (None, ""))
    values = {f"part{number}": part for number, part in enumerate(kept)}
    return Text(separator.join(f"{{{name}}}" for name in values), **values)


def counted(number: int, noun: str) -> Text:
    """Return "1 image" or "2 images". The noun is mmlab's own word, never the user's."""
    return Text(f"{{number:,}} {noun}{'' if number == 1 else 's'}", number=number)

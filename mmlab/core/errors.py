"""The one exception that mmlab raises on purpose."""

import importlib
from types import ModuleType


class MmlabError(Exception):
    """Bad input, or work that could not run. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: the message is the whole story, so a notebook shows no stack.
        return [f"MmlabError: {self}"]


class NotCovered(MmlabError):
    """A model, release or input of which mmlab can say nothing. A diagnosis says "not checked"."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MmlabError(
            f"This needs {module}, which could not be imported ({error}). Install mmlab's "
            f'"{extra}" extra: in a clone, pip install ".[{extra}]"'
        ) from error


def clip(value: object, length: int = 80) -> str:
    """Return a user's value, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= length else text[: length - 1] + "…"

"""The one exception that mmlab raises on purpose."""

import importlib
import sys
from types import ModuleType


class MmlabError(Exception):
    """Bad input, or work that could not run. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: the message is the whole story, so a notebook shows no stack.
        return [f"MmlabError: {self}"]


class NotCovered(MmlabError):
    """A model, release or input of which mmlab can say nothing. A diagnosis says "not checked"."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        from mmlab.core.packages import missing

        pip = "%pip" if "ipykernel" in sys.modules else "pip"
        raise MmlabError(
            f"This needs {module}, which could not be imported ({error}). Install what is missing "
            f'of mmlab\'s "{extra}" extra: {pip} install {" ".join(missing(extra)) or module}'
        ) from error


def clip(value: object, length: int = 80) -> str:
    """Return a user's value, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= length else text[: length - 1] + "…"

"""Chooses how an engine looks inside an answer."""

from collections.abc import Sequence
from typing import Any, Protocol

from mmlab.core.progress import Report, silent
from mmlab.core.request import Request
from mmlab.generate.engines.answer_tokens import Inside, Token
from mmlab.generate.engines.base import Engine, Generation
from mmlab.generate.engines.server_reader import ServerReader
from mmlab.generate.engines.settings import Settings


class Reader(Protocol):
    def read(self, request: Request, settings: Settings, answer: Generation | None) -> Inside:
        """Return the given answer, or else a new one, with all that is known of its tokens."""

    def go_on(
        self, request: Request, settings: Settings, start: Sequence[Token], choice: str | int
    ) -> Generation:
        """Return an answer that begins with these tokens and then the chosen text or id."""


def reader_for(engine: Engine, report: Report = silent) -> Reader:
    if engine.device is None:
        return ServerReader(engine, report)
    from mmlab.generate.engines.local.reader import LocalReader  # it needs torch

    local: Any = engine
    return LocalReader(local, report)

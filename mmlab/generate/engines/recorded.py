"""Records a live engine's answers, and replays them."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmlab.core import storage
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.progress import Report, silent
from mmlab.core.request import Request
from mmlab.core.result import Basis
from mmlab.generate.engines.base import Engine, Generation, Job, Results, Snapshots
from mmlab.generate.engines.body import fingerprint
from mmlab.generate.engines.faults import with_faults
from mmlab.generate.engines.settings import BASIC_SETTINGS, Settings
from mmlab.read.text import parse_value, read_text

FORMAT_VERSION = 3  # earlier versions lack some fields, which get their defaults
# Part of the stored format: a key holds these settings always, and the others only when used.
_ALWAYS_IN_KEY = (*BASIC_SETTINGS, "seed", "logprobs")


@dataclass(frozen=True)
class Tape:
    """Recorded answers, keyed by a digest of their question."""

    basis: Basis
    generations: dict[str, Generation] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> Path:
        storage.check_writable(path, "recording")
        document = storage.dump("recording", FORMAT_VERSION, {"tape": self})
        return storage.write_atomically(path, document)


def open_tape(path: str | os.PathLike[str]) -> Tape:
    document = parse_value(read_text(path), str(path))
    document = storage.check_format(document, "recording", FORMAT_VERSION, path)
    tape: Tape = storage.restore(Tape, document.get("tape"), path)
    return tape


def _settings_key(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _ALWAYS_IN_KEY} | settings.given()


class RecordedEngine(Engine):
    """Records the answers of a `live` engine or, without one, replays the tape."""

    def __init__(
        self, tape: Tape, live: Engine | None = None, faults: tuple[str, ...] = ()
    ) -> None:
        self.tape, self._live, self._faults = tape, live, faults
        self.deployment = Deployment(tape.basis.model)
        recorded = with_faults(replace(tape.basis, how="recorded"), faults)
        self.basis = live.basis if live else recorded

    def _key(self, *question: Any) -> str:
        text = json.dumps(storage.to_plain([self._faults, *question]), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    def _value(self, ask: Callable[[Engine], Any], *question: Any) -> Any:
        key = self._key(*question)
        if self._live:
            self.tape.values[key] = ask(self._live)
        if key not in self.tape.values:
            raise MmlabError(say("engines.not-recorded"))
        return self.tape.values[key]

    def run(
        self, jobs: Sequence[Job], report: Report = silent, snapshots: Snapshots | None = None
    ) -> Results:
        keys = [self._key("run", fingerprint(request), _settings_key(row)) for request, row in jobs]
        if self._live:
            for index, answer in self._live.run(jobs, report, snapshots):
                self.tape.generations[keys[index]] = replace(answer, basis=Basis("recorded", ""))
        if not all(key in self.tape.generations for key in keys):
            raise MmlabError(say("engines.not-recorded"))
        for index, key in enumerate(keys):
            yield index, replace(self.tape.generations[key], basis=self.basis)

    def prompt_ids(self, request: Request) -> list[int]:
        ids = self._value(lambda live: live.prompt_ids(request), "ids", fingerprint(request))
        return list(ids)

    def score(self, ids: Sequence[int]) -> list[float]:
        return list(map(float, self._value(lambda live: live.score(ids), "score", ids)))

    def special_ids(self) -> dict[str, list[int]]:
        return dict(self._value(lambda live: live.special_ids(), "special"))

    def model_defaults(self) -> dict[str, Any] | None:
        defaults = self._value(lambda live: live.model_defaults(), "defaults")
        return None if defaults is None else dict(defaults)

    def with_fault(self, name: str) -> Engine:
        live = self._live.with_fault(name) if self._live else None
        return RecordedEngine(self.tape, live, (*self._faults, name))

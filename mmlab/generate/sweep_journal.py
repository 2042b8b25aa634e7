"""Saves a sweep's answers as they finish, one line each, so that the same call can resume it."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from mmlab.core import storage
from mmlab.core.errors import MmlabError
from mmlab.core.request import Request
from mmlab.generate.engines.base import Engine, Generation
from mmlab.generate.engines.body import fingerprint
from mmlab.generate.engines.settings import Settings

KIND, FORMAT_VERSION = "sweep-progress", 1


class Journal:
    """A file of answers, each under a digest of its engine, its request and its settings."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._saved: dict[str, Generation] = {}
        self._fingerprints: dict[int, str] = {}  # by the id of a request, which the sweep keeps
        storage.check_writable(self._path, KIND)
        if not self._path.exists() or not self._path.stat().st_size:
            storage.write_atomically(self._path, storage.dump(KIND, FORMAT_VERSION, {}))
        self._read()

    def _read(self) -> None:
        with self._path.open(encoding="utf-8-sig", errors="replace") as file:
            line, header = file.readline(1000), None
            with suppress(ValueError):
                header = json.loads(line)
            if not isinstance(header, dict) or header.get("format") != f"mmlab-{KIND}":
                raise MmlabError(
                    f"{self._path} exists, and save_to= did not write it. Choose another name."
                )
            storage.check_format(header, KIND, FORMAT_VERSION, self._path)
            for line in file:
                # A line that a lost kernel left half written is generated again.
                with suppress(ValueError, LookupError, TypeError, MmlabError):
                    entry = json.loads(line)
                    answer = storage.restore(Generation, entry["answer"], self._path)
                    self._saved[entry["key"]] = answer
        if not line.endswith("\n"):
            self._append("\n")

    def _append(self, text: str) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise MmlabError(f"Cannot write {self._path}: {error.strerror}.") from error

    def key(self, name: str, engine: Engine, request: Request, settings: Settings) -> str:
        if id(request) not in self._fingerprints:
            self._fingerprints[id(request)] = json.dumps(fingerprint(request), sort_keys=True)
        basis, values = engine.basis, settings.given() | settings.resolution()
        parts = [name, basis.model, basis.versions, self._fingerprints[id(request)], values]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def find(self, key: str) -> Generation | None:
        return self._saved.get(key)

    def add(self, key: str, answer: Generation) -> None:
        self._append(json.dumps(storage.to_plain({"key": key, "answer": answer})) + "\n")

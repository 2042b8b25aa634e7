"""All that one or more pastes hold: requests, launches, logs, prose, and what was not read."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.read.bodies import Route
from mmlab.read.curl import CLIENTS, parse_body, sent_body
from mmlab.read.flags import Launch
from mmlab.read.launch import find_launch, flags_launch
from mmlab.read.local_files import WHY_NOT_OPENED, LocalFiles
from mmlab.read.manifest import manifest_launches, read_dockerfile, without_templates
from mmlab.read.pieces import Piece
from mmlab.read.prose import leads_to_output, output_in_words
from mmlab.read.python.calls import read_script
from mmlab.read.shell import Command, Shell
from mmlab.read.sort import has_words, sort_text
from mmlab.read.text import is_python, parse_value, parse_yaml, straighten
from mmlab.read.unknown import shown

PROSE = "the prose, except for the model, versions, GPU and symptom that it names."
# Programs that neither start vLLM nor send it anything.
_HARMLESS = re.compile(
    r"(?:sudo )?(?:source|\.|echo|cat|tee|cd|mkdir|sleep|set|unset|pip3?|uv (?:pip|venv)|conda|git"
    r"|apt(?:-get)?|jq|grep|tail|head|base64|wait|trap|exit|true|:|nvidia-smi|hf|huggingface-cli"
    r"|docker (?:container )?(?:pull|logs|stop|rm)|module|kubectl|helm"
    r"|python\S* (?:-m (?:json|pip)|\S*collect_env))\b"
)


class Paste(NamedTuple):
    text: str
    local: LocalFiles = LocalFiles()


@dataclass
class Contents:
    parts: list[str] = field(default_factory=list)  # in words
    bodies: list[tuple[Any, Route]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    prose: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    failures: list[MmlabError] = field(default_factory=list)  # of parts that could not be read
    unopened: list[str] = field(default_factory=list)  # media files that the paste may not open
    shell: Shell = field(default_factory=Shell)

    @property
    def is_empty(self) -> bool:
        return not (self.bodies or self.launches or self.logs)

    def quote(self, text: str, length: int = 80) -> str:
        """Return the start of a text for a message. Secrets go first, before any is cut."""
        return clip(self.shell.secrets.hide(shown(text.strip()[:4000])), length)

    def add_body(self, body: Any, route: Route) -> None:
        body, refused = self.shell.local.confine(body, is_sent=route == "http")
        self.bodies.append((body, route))
        self.unopened += [f"the file {clip(name)}. {WHY_NOT_OPENED}" for name in refused]

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """One part's failure leaves the others to be read."""
        try:
            yield
        except MmlabError as error:
            self.failures.append(error)
            self.unread.append(f"{what}. {shown(str(error))}")

    def _command(self, command: Command, has_script: bool) -> None:
        line = " ".join(command.words[:12])
        own = self.shell.child(command.variables)
        clients = [at for at, word in enumerate(command.words[:6]) if re.fullmatch(CLIENTS, word)]
        if clients:
            if (body := sent_body(command, self.shell)) is not None:
                self.add_body(body, "http")
                self.parts.append(f"a {command.words[clients[0]].removesuffix('.exe')} command")
        elif _HARMLESS.match(line):
            self.prose.append(f"# {line}")  # pip may name a release
        elif launch := find_launch(command.words, own):
            self.launches.append(launch)
            self.parts.append("a serve command")
        elif not (has_script and re.match(r"python\S* \S+\.py$", line)):
            self.unread.append(f"the command {self.quote(line)}.")

    def _shell(self, pieces: list[Piece], has_script: bool) -> None:
        texts = [piece.text for piece in pieces]
        # Apart, one broken command spoils no other. An `if` or a loop needs its lines together.
        has_blocks = any(re.fullmatch(r"\s*(?:fi|done)\s*", text) for text in texts)
        for text in ["\n".join(texts)] if has_blocks else texts:
            with self._reading(f"the command {self.quote(text, 50)}"):
                for command in self.shell.run(text):
                    self._command(command, has_script)

    def _script(self, sources: list[str]) -> None:
        """An issue's snippets share their names, so they are read as one script."""
        sources = [each if is_python(each) else straighten(each) for each in sources]
        sources = [each for each in sources if not each.startswith("@")]
        whole = [each for each in sources if is_python(each)]
        for broken in [each for each in sources if each not in whole][:3]:
            with self._reading(f"the Python at {self.quote(broken, 40)}"):
                read_script(broken, self.shell)
        with self._reading("the Python script"):
            calls = read_script("\n".join(whole), self.shell)
            for body, route in calls.bodies:
                self.add_body(body, route)
            self.launches += calls.launches
            self.unread += calls.unread
            self.assumed += calls.assumed
            if calls.bodies or calls.launches:
                self.parts.append("a Python script")
            elif whole:
                self.unread.append("the Python, in which mmlab finds no request and no LLM(...).")

    def add_manifest(self, piece: Piece) -> None:
        with self._reading("the manifest"):
            if piece.kind == "dockerfile":
                value = read_dockerfile(piece.text)
            elif piece.text.lstrip().startswith(("{", "[")):
                value = parse_value(piece.text, "The deployment")
            else:
                value = parse_yaml(without_templates(straighten(piece.text)))
            self.launches += manifest_launches(value, self.shell)
            self.parts.append("a Dockerfile" if piece.kind == "dockerfile" else "a manifest")

    def _request(self, text: str) -> None:
        with self._reading("the request"):
            is_fragment = not text.lstrip().startswith(("{", "["))
            body = parse_body(f"{{{text}}}" if is_fragment else text, "The request")
            is_wrapped = isinstance(body, Mapping) and isinstance(body.get("body"), Mapping)
            self.add_body(body["body"] if is_wrapped else body, "written")
            self.parts.append("a request")

    def _flags(self, text: str) -> None:
        with self._reading("the flags"):
            if self.launches:
                self.unread.append(f"the flags {self.quote(text)}, apart from a command.")
            else:
                self.add_words(text)

    def add_words(self, text: str) -> None:
        """What follows `vllm serve`, given without it."""
        for command in self.shell.run(f"serve {text.strip()}"):
            self.launches.append(flags_launch(command.words[1:], "module", self.shell))
            self.parts.append("flags")
            return

    def _piece(self, piece: Piece) -> None:
        match piece.kind:
            case "request":
                self._request(piece.text)
            case "manifest" | "dockerfile":
                self.add_manifest(piece)
            case "log":
                self.logs.append(piece.text)
            case "prose":
                self.prose.append(piece.text)
            case "reply":
                self.prose.append(output_in_words(piece.text))
                self.unread.append(
                    "the server's reply. mmlab.outputs labels empty or looping text."
                )
            case "other":
                if self.prose and leads_to_output(self.prose[-1]):
                    self.prose.append(output_in_words(piece.text))
                self.prose.append(f"# {' '.join(piece.text[:2000].split())}")
                self.unread.append(f"the block that begins {self.quote(piece.text, 50)}.")

    def _join_configs(self) -> None:
        """`--config FILE` and that file's text, pasted apart, are one launch."""
        users = [each for each in self.launches if "config" in each.deployment.other_flags]
        configs = [each for each in self.launches if each.launcher == "other" and each not in users]
        if users and len(configs) != 1:
            name = users[0].deployment.other_flags["config"]
            why = f" {WHY_NOT_OPENED}" if self.shell.local.refuses(str(name)) else ""
            self.unread.append(f"the flags in {clip(name)}. Paste that file too.{why}")
        elif users:
            user, config = users[0], configs[0]
            joined = user.deployment.over(config.deployment)
            flags = {name: value for name, value in joined.other_flags.items() if name != "config"}
            self.launches = [
                replace(
                    user,
                    deployment=replace(joined, other_flags=flags),
                    flags=config.flags + user.flags,
                    unknown=config.unknown | user.unknown,
                    problems=config.problems | user.problems,
                )
            ]

    def add(self, pastes: list[Paste]) -> None:
        for paste in pastes:
            self.shell.secrets.learn(paste.text)
        sorted_pastes = [(paste.local, sort_text(paste.text)) for paste in pastes]
        pieces = [piece for _, own in sorted_pastes for piece in own]
        scripts = [piece.text for piece in pieces if piece.kind == "script"]
        for self.shell.local, own in sorted_pastes:
            for is_shell, group in groupby(own, lambda piece: piece.kind == "shell"):
                if is_shell:
                    self._shell(list(group), bool(scripts))
                for piece in () if is_shell else group:
                    self._piece(piece)
        if scripts:
            self.shell.local = _common_files(sorted_pastes, "script")
            # NAME=value reads the same in both languages.
            shared = [p.text for p in pieces if p.kind == "shell" and _is_assignment(p.text)]
            self._script([*shared, *scripts])
        self.shell.local = _common_files(sorted_pastes, "flags")
        for piece in pieces:
            if piece.kind == "flags":
                self._flags(piece.text)
        self._join_configs()
        if has_words("\n".join(self.prose)[: limits.PROSE_CHARS]):
            self.parts.append("prose")
            self.unread.append(PROSE)


def _common_files(pastes: list[tuple[LocalFiles, list[Piece]]], kind: str) -> LocalFiles:
    """Return the files that every paste with a piece of this kind may open."""
    rights = {local for local, pieces in pastes if any(piece.kind == kind for piece in pieces)}
    first = pastes[0][0]
    return rights.pop() if len(rights) == 1 else LocalFiles(passed=first.passed)


def _is_assignment(text: str) -> bool:
    return bool(re.match(r"\w+=", text)) and is_python(text)

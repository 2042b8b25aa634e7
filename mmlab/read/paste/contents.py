"""Collects all that pastes hold: requests, launches, logs, prose, and what could not be read."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import join, say
from mmlab.read.flags import Launch
from mmlab.read.paste.body import Call, InvalidRequest
from mmlab.read.paste.client import CLIENTS, parse_body, read_client_command
from mmlab.read.paste.command import command_launch, flags_launch
from mmlab.read.paste.local_files import LocalFiles
from mmlab.read.paste.manifest import manifest_launches, read_dockerfile, without_templates
from mmlab.read.paste.pieces import Piece
from mmlab.read.paste.prose import leads_to_answer, symptom_of_answer
from mmlab.read.paste.shell import Command, Shell
from mmlab.read.paste.sort import sort_text
from mmlab.read.text import is_python, parse_value, parse_yaml, straighten

_PIP_INSTALL = r"pip3? install (?:[^\n&;\\]|\\\n){1,400}"


class Paste(NamedTuple):
    text: str
    local: LocalFiles = LocalFiles()
    path: Path | None = None  # of the file that holds it


@dataclass
class Contents:
    """What pastes hold. Each add method reads one kind of part into it."""

    shell: Shell
    parts: list[str] = field(default_factory=list)  # in words
    calls: list[Call] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    prose: list[str] = field(default_factory=list)
    mentions: list[str] = field(default_factory=list)  # only searched for names
    symptoms: list[str | None] = field(default_factory=list)  # of the answers that were pasted
    unread: list[str] = field(default_factory=list)
    unopened: list[str] = field(default_factory=list)  # media files that the paste may not open
    assumed: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    errors: list[MmlabError] = field(default_factory=list)  # of parts that could not be read

    @property
    def is_empty(self) -> bool:
        return not (self.calls or self.launches or self.logs)

    @property
    def words(self) -> str:
        return "\n".join(self.prose)[: limits.PROSE_CHARS]

    @property
    def searched_text(self) -> str:
        return "\n".join([*self.prose, *self.mentions])[: limits.PROSE_CHARS]

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Note an error in one part, and leave the others to be read."""
        try:
            yield
        except InvalidRequest as error:
            self.errors.append(error)
            message = say("paste.invalid-request", reason=error.args[0])
            self.findings.append(finding("request-invalid", message, outcome="rejected"))
        except MmlabError as error:
            self.errors.append(error)
            self.unread.append(say("paste.unread-part", what=what, reason=error.args[0]))

    def _add_call(self, call: Call) -> None:
        body, refused = self.shell.local.confine(call.body, is_sent=call.client.route == "http")
        self.calls.append(replace(call, body=body))
        why = say("paste.why-not-opened")
        self.unopened += [say("paste.unopened", name=clip(name), why=why) for name in refused]

    def _add_command(self, command: Command, has_script: bool) -> None:
        line = " ".join(command.words[:12])
        clients = [i for i, word in enumerate(command.words[:6]) if re.fullmatch(CLIENTS, word)]
        if command.cannot_matter or (has_script and re.match(r"python\S* \S+\.py$", line)):
            return
        if clients:
            if call := read_client_command(command, clients[0], self.shell):
                self._add_call(call)
                program = command.words[clients[0]].removesuffix(".exe")
                self.parts.append(say("paste.part-client", program=program))
        elif launch := command_launch(command, self.shell):
            self.launches.append(launch)
            self.parts.append(say("paste.part-serve"))
        else:
            self.unread.append(say("paste.unknown-command", command=self.shell.quote(line)))

    def _add_shell(self, texts: list[str], has_script: bool) -> None:
        # Apart, one broken command spoils no other. An `if` or a loop needs its lines together.
        has_blocks = any(re.fullmatch(r"\s*(?:fi|done)\s*", text) for text in texts)
        for text in ["\n".join(texts)] if has_blocks else texts:
            with self.reading(say("paste.the-command", start=self.shell.quote(text, 50))):
                for command in self.shell.run(text):
                    self._add_command(command, has_script)

    def _add_scripts(self, sources: list[str]) -> None:
        """Read an issue's snippets as one script, since they share their names."""
        from mmlab.read.paste.script import read_script  # slow to import, and often not needed

        sources = [source if is_python(source) else straighten(source) for source in sources]
        sources = [source for source in sources if not source.startswith("@")]
        valid = list(filter(is_python, sources))
        for broken in [source for source in sources if source not in valid][:3]:
            with self.reading(say("paste.the-python", start=self.shell.quote(broken, 40))):
                read_script(broken, self.shell)
        with self.reading(say("paste.the-script")):
            script = read_script("\n".join(valid), self.shell)
            for call in script.calls:
                self._add_call(call)
            self.launches += script.launches
            self.unread += script.unread
            self.assumed += script.assumed
            if script.calls or script.launches:
                self.parts.append(say("paste.part-script"))
            elif valid:
                self.unread.append(say("paste.script-without-request"))

    def add_manifest(self, piece: Piece) -> None:
        with self.reading(say("paste.the-manifest")):
            part = say("paste.part-manifest")
            if piece.kind == "dockerfile":
                manifest, part = read_dockerfile(piece.text), say("paste.part-dockerfile")
            elif piece.text.lstrip().startswith(("{", "[")):
                manifest = parse_value(piece.text, say("paste.the-deployment"))
            else:
                manifest = parse_yaml(without_templates(straighten(piece.text)))
            self.launches += manifest_launches(manifest, self.shell)
            self.parts.append(part)

    def add_request(self, text: str) -> None:
        with self.reading(say("paste.the-body")):
            body, _ = parse_body(text)
            is_wrapped = isinstance(body, Mapping) and isinstance(body.get("body"), Mapping)
            self._add_call(Call(body["body"] if is_wrapped else body))
            self.parts.append(say("paste.part-request"))

    def add_flags(self, text: str) -> None:
        """Add what follows `vllm serve`, given without it."""
        with self.reading(say("paste.the-flags")):
            for number, command in enumerate(self.shell.run(f"serve {text.strip()}")):
                if number == 0:
                    self.launches.append(flags_launch(command.words[1:], "module", self.shell))
                    self.parts.append(say("paste.part-flags"))
                else:
                    self._add_command(command, has_script=False)

    def _add_piece(self, piece: Piece) -> None:
        text = piece.text
        match piece.kind:
            case "request":
                self.add_request(text if text.lstrip().startswith(("{", "[")) else f"{{{text}}}")
            case "manifest" | "dockerfile":
                self.add_manifest(piece)
            case "log":
                self.logs.append(text)
            case "prose":
                self.prose.append(text)
            case "mention":
                self.mentions.append(text)
            case "reply":
                self.symptoms.append(symptom_of_answer(text))
                self.unread.append(say("paste.reply"))
            case "other":
                if self.prose and leads_to_answer(self.prose[-1]):
                    self.symptoms.append(symptom_of_answer(text))
                self.mentions.append(text[:2000])
                self.unread.append(say("paste.unknown-block", start=self.shell.quote(text, 50)))

    def join_config(self) -> None:
        """Join `--config FILE` and that file's text, pasted apart, into one launch."""
        named = [launch.config_file for launch in self.launches]
        names = dict.fromkeys(name for name in named if name is not None)
        configs = [launch for launch in self.launches if launch.is_config]
        if len(names) == 1 and len(configs) == 1 and configs[0].config_file is None:
            self.launches = [
                launch if launch.config_file is None else launch.with_config(configs[0])
                for launch in self.launches
                if not launch.is_config
            ]
            return
        for name in names:
            missing = say("paste.config-in-file", name=self.shell.quote(name))
            self.unread.append(join([missing, self.shell.local.refusal(name)]))

    def _add_in_order(self, pieces: list[Piece], has_script: bool) -> None:
        """Add all but scripts and bare flags, which depend on what the other pastes hold."""
        for is_shell, group in groupby(pieces, lambda piece: piece.kind == "shell"):
            if is_shell:
                self._add_shell([piece.text for piece in group], has_script)
            else:
                for piece in group:
                    self._add_piece(piece)

    def add(self, pastes: list[Paste]) -> None:
        for paste in pastes:
            self.shell.secrets.learn(paste.text)
        sorted_pastes = [(paste.local, sort_text(paste.text)) for paste in pastes]
        all_pieces = [piece for _, pieces in sorted_pastes for piece in pieces]
        scripts = [piece.text for piece in all_pieces if piece.kind == "script"]
        for local, pieces in sorted_pastes:
            self.shell.local = local
            self._add_in_order(pieces, has_script=bool(scripts))
        if scripts:
            self.shell.local = _common_files(sorted_pastes, "script")
            assignments = [piece.text for piece in all_pieces if _is_assignment(piece)]
            self._add_scripts(assignments + scripts)
        self.shell.local = _common_files(sorted_pastes, "flags")
        for piece in all_pieces:
            if piece.kind in ("shell", "manifest", "dockerfile"):
                self.mentions += re.findall(_PIP_INSTALL, piece.text)
            elif piece.kind == "flags" and self.launches:
                self.unread.append(say("paste.loose-flags", flags=self.shell.quote(piece.text)))
            elif piece.kind == "flags":
                self.add_flags(piece.text)
        self.shell.local = pastes[0].local
        self.join_config()


def _common_files(pastes: list[tuple[LocalFiles, list[Piece]]], kind: str) -> LocalFiles:
    """Return the files that every paste with a piece of this kind may open."""
    rights = {local for local, pieces in pastes if any(piece.kind == kind for piece in pieces)}
    return rights.pop() if len(rights) == 1 else LocalFiles(passed=pastes[0][0].passed)


def _is_assignment(piece: Piece) -> bool:
    """Return whether a shell's piece is NAME=value, which reads the same in Python."""
    return piece.kind == "shell" and bool(re.match(r"\w+=", piece.text)) and is_python(piece.text)

"""Finds the requests, scripts, commands and manifests in a block of text, each by how it begins."""

import re
import textwrap
from collections.abc import Iterator
from typing import Literal, NamedTuple

from mmlab.core import limits
from mmlab.read.paste.client import CLIENTS
from mmlab.read.paste.dialects import PROMPT, STRETCH
from mmlab.read.text import is_python

Kind = Literal[
    "request",
    "reply",
    "script",
    "shell",
    "flags",
    "manifest",
    "dockerfile",
    "log",
    "prose",
    "mention",  # text that is only searched for a model, versions and a GPU
    "other",
]


class Piece(NamedTuple):
    kind: Kind
    text: str


_WRAPPERS = r"(?:(?:sudo|time|nohup|exec|env|setsid|srun|uvx?|poetry|conda|apptainer|singularity) )"
PYTHON = r"(?:[\w./~-]{0,200}/)?python[\d.]*"
_PROGRAMS = (
    rf"(?:[\w./~-]{{0,200}}/)?vllm +(?:serve|bench|run-batch|chat)(?:\s|$)|{CLIENTS}\s"
    rf"|(?:docker|podman|nerdctl) +(?:run|create|container|exec|pull|stop|rm|logs)\b"
    rf"|{PYTHON} +(?:-|\S+\.py\b)|lm(?:ms)?[_-]eval +-"
    r"|accelerate launch |(?:ba)?sh +(?:-c|\S+\.sh\b)"
)
_HOUSEKEEPING = (
    r"(?:export|source|echo|cat|cd|mkdir|sleep|unset|pip3?|kubectl|helm|git|module|apt(?:-get)?) \S"
    r"|set +(?:-|\"?\w+=)|(?:if|elif|while|until) .{0,400}; *(?:then|do)\b|for .{0,400}; *do\b"
    r"|(?:then|else|fi|do|done|nvidia-smi)$|(?:hf|huggingface-cli) (?:download|login|auth)"
)
_START = re.compile(
    rf"""(?mx) ^(?P<indent>[ \t]*+)(?:
        (?P<traceback>(?:Traceback\ \(most.*|File\ ".*(?:\n(?!File\ ").+)?)(?:\n[ \t]+.*)*+)
      | (?P<dockerfile>FROM\ \S+(?:\ (?i:as)\ \S+)?[ ]*$|ARG\ \w+=|(?:CMD|ENTRYPOINT)\ [\["vp])
      | (?:(?P<prompt>(?-x:{PROMPT}))|%(?=pip))?
        (?P<shell>(?-x:{_WRAPPERS}|{_PROGRAMS}|{_HOUSEKEEPING}|\$[\w:]+ *= *\S))
      | (?-x:{PROMPT})?(?P<variable>[A-Za-z_]\w*\+?=(?![\[{{=]|[\w.]+\(|f?["']{{3}}|f["']))
      | (?P<value>[{{]|\[\s*+[{{\["'“]|\[\s*+$)
      | (?:const|let|var)\ .{{0,200}}?\((?P<object>[{{])
      | (?P<fragment>["'“](?:model|messages)["'”]\ ?:)
      | (?P<flags>--[a-z][\w.-]+(?:[\ =]|$))
      | (?P<yaml>(?:-\ +)?[a-z][\w-]*:(?:\ |$)|-\ +["']?--[a-z])
      | (?P<script>(?:import|from|def|class|async|await|assert)\ |@\w|["']{{3}}
          |(?:with|for|if|while|try)\b.{{0,400}}:[ ]*(?:\#.*)?$
          |(?!\w*(?:Error|Exception)\()[A-Za-z_][\w.]*+
           (?:\(|(?:\[.{{1,80}}\]|(?:,\ ?\w+)+|:\ [\w\[\], ]+)?\ ?\+?=[^=]))
    )"""
)
_SENTENCE = r"(?<!\S)(?:[A-Za-z][a-z']*,? +){3}[a-z]+\b|[\u4e00-\u9fff]{4}"
_HAS_FLAG = r"\s--?[A-Za-z]|\\$|[\"|>]|'.*'"
_YAML_LINE = r"(?:[ \t#].*|- .*|---|[a-z][\w./-]*:(?: .*)?|\{\{.*|)(?:\n|\Z)"
_YAML_BLOCK = rf".*\n?(?:{_YAML_LINE})*+"
_YAML_KEY = (
    r"(?m)^[ \t-]*+(?:(?:args|command|entrypoint|extraArgs|modelURL|storageUri|engine_kwargs|model"
    r"|apiVersion|dtype|max[-_][\w-]+|tensor[-_]parallel[-_]size):|image: .*vllm)|^ *- +\W?--\w"
)
_DOCKERFILE = r"(?:(?:[A-Z]{3,11} (?:.*\\[ \t]*\n)*+.*|#.*|)(?:\n|\Z))*+"
_NOT_A_REQUEST = re.compile(r"""\{\s*["'](?:log|error|detail|message|level)["']|.{0,20}"error\"""")
_REQUEST_KEY = re.compile(r"""(?<![\w\\])(?:messages|role|prompt(?:_token_ids)?)["'”]?\s*:""")
_MANIFEST_KEY = r"""\A\[\s*["'](?:--|vllm|python|serve)|["'](?:args|command)["']\s*:"""
_ENVIRONMENT = r"Collecting environment information|PyTorch version *:|vLLM Version *:"
_UNCLOSED_TRIES = 8  # each costs a pass over the rest of the text
_TOKEN = re.compile(
    r'''""".*?(?:"""|\Z) | \'\'\'.*?(?:\'\'\'|\Z)
      | "(?:[^"\\]++|\\.)*+" | '(?:[^'\\\n]++|\\.)*+' | “[^”\n]{0,2000}”
      | (?:\#|(?<!\S)//)[^\n]* | \\\n | [][(){}\n]''',
    re.VERBOSE | re.DOTALL,
)
_NEXT_LINE = r"(?:[ \t]*+(?:#[^\n]*)?\n)*+([ \t]*+)((?:else|elif|except|finally)\b)?"
_HERE_STRING = r"""(?s)[^\n]{0,80}@(['"])\n.*?\n\1@"""


def line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _paragraph_end(text: str, start: int) -> int:
    end = text.find("\n\n", start)
    return len(text) if end < 0 else end


def command_end(text: str, start: int) -> int:
    """Return the end of the shell command that starts here, with its continued lines."""
    if text[start] == "$":
        here_string = re.compile(_HERE_STRING).match(text, start, start + 2**20)  # PowerShell's
        if here_string:
            return here_string.end()
    first_line = text[start : line_end(text, start)]
    if '^"' in first_line:  # in Chrome's form for cmd, only a caret goes on
        last = re.compile(r"(?<![\^\n])\n").search(text, start)
        return last.start() if last else len(text)
    depth = 0
    for match in re.compile(STRETCH).finditer(text, start):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if match[0] == "\n" and (depth <= 0 or text.startswith("\n", match.end())):
            return match.start()
    return len(text)


def value_end(text: str, start: int) -> int | None:
    """Return the place just past the bracket that closes the one at `start`, if one does."""
    depth = 0
    for match in _TOKEN.finditer(text, start):
        if match[0] in "[{(":
            depth += 1
        elif match[0] in "]})":
            depth -= 1
            if depth == 0:
                return match.end()
    return None


def _statement_end(text: str, start: int, indent: int) -> int | None:
    """Return the end of a statement and its block, or None if a bracket is never closed."""
    depth, has_block = 0, False
    for match in _TOKEN.finditer(text, start):
        if match[0] in "[{(":
            depth += 1
        elif match[0] in "]})":
            depth -= 1
        elif match[0].startswith("#") or match[0] == "\n":
            if depth > 0 or text[match.start() - 1] == "\n":
                continue
            before = text[max(start, match.start() - 20) : match.start()].rstrip()
            has_block = has_block or before.endswith(":")
            if match[0] == "\n" and not (has_block and _block_goes_on(text, match.end(), indent)):
                return match.start()
    return None if depth > 0 else len(text)


def _block_goes_on(text: str, start: int, indent: int) -> bool:
    following = re.compile(_NEXT_LINE).match(text, start, start + 4000)
    return bool(following and (len(following[1]) > indent or following[2]))


def is_sentence(line: str) -> bool:
    return bool(re.search(_SENTENCE, line[:400]))


class _Finder:
    """Each method returns the kind and the end of what starts at a place. The kind may be None."""

    def __init__(self, text: str) -> None:
        self.text = text
        environment = re.search(_ENVIRONMENT, self.text)
        self._environment_at = environment.start() if environment else len(self.text)
        self._no_yaml_before = 0
        self._tries = _UNCLOSED_TRIES

    def _closed(self, end: int | None, start: int) -> int:
        """Return the end. What is never closed ends with its paragraph, or at last its line."""
        if end is not None:
            return end
        self._tries -= 1
        return _paragraph_end(self.text, start) if self._tries >= 0 else line_end(self.text, start)

    def _bracket_end(self, start: int) -> int:
        return self._closed(value_end(self.text, start) if self._tries > 0 else None, start)

    def _value(self, start: int) -> tuple[Kind | None, int]:
        if _NOT_A_REQUEST.match(self.text, start):
            return None, line_end(self.text, start)
        end = self._bracket_end(start)
        value = self.text[start:end]
        if re.search(r"""["']choices["']\s*:""", value[:2000]):
            return "reply", end
        if _REQUEST_KEY.search(value):
            return "request", end
        return ("manifest" if re.search(_MANIFEST_KEY, value) else None), end

    def _fragment(self, start: int) -> tuple[Kind | None, int]:
        """Follow a body without its braces, key after key, for as long as commas join them."""
        member = re.compile(r"""\s*+["'“]\w+["'”] ?:\s*+(?:(?=[\[{])|"(?:[^"\\]|\\.)*+"|[^,\n]*)""")
        end = start
        while match := member.match(self.text, end):
            end = match.end()
            if self.text.startswith(("[", "{"), end):
                end = self._bracket_end(end)
            if self.text.startswith(",", end):
                end += 1
        return ("request" if _REQUEST_KEY.search(self.text, start, end) else None), end

    def _script(self, start: int, indent: int) -> tuple[Kind | None, int]:
        line = line_end(self.text, start)
        if self.text.startswith("@", start):  # a decorator changes no request
            return ("script" if is_python(self.text[start + 1 : line]) else None), line
        closing = _statement_end(self.text, start, indent) if self._tries > 0 else None
        end = self._closed(closing, start)
        source = textwrap.dedent(self.text[start - indent : end])
        if is_python(source) or re.search(r"\.create\(|\bLLM\(|\.post\(|[\"']role[\"']", source):
            return "script", end
        if closing is not None and end - start > 10_000:
            self._tries -= 1
        return None, line

    def _shell(self, match: re.Match[str], start: int) -> tuple[Kind | None, int]:
        end = line_end(self.text, start)
        line = self.text[start:end]
        is_setting = bool(match["variable"]) and not re.search(_PROGRAMS + r"|\\$", line[:2000])
        has_more_words = re.match(r"\w+=[^\s\"'$(]*,? +\S", line)
        if is_setting and (has_more_words or start > self._environment_at):  # printed, not typed
            return None, end
        if is_sentence(line) and not re.search(_HAS_FLAG, line) and not match["prompt"]:
            return None, end
        return ("flags" if match["flags"] else "shell"), command_end(self.text, start)

    def _yaml(self, start: int, line_start: int) -> tuple[Kind | None, int]:
        if start >= self._no_yaml_before:
            block = re.compile(_YAML_BLOCK).match(self.text, line_start)
            assert block  # it takes any line
            if re.search(_YAML_KEY, block[0]):
                return "manifest", block.end()
            self._no_yaml_before = block.end()
        end = line_end(self.text, start)
        is_annotated = re.match(r"\w+: [\w\[\], .]+ = ", self.text[start:end])  # n: int = 3
        return self._script(start, start - line_start) if is_annotated else (None, end)

    def _next(self, opening: re.Match[str]) -> tuple[Kind | None, int]:
        start = opening.start(opening.lastgroup or 0)
        match opening.lastgroup:
            case "shell" | "variable" | "flags":
                return self._shell(opening, start)
            case "value" | "object":
                return self._value(start)
            case "fragment":
                return self._fragment(start)
            case "script":
                return self._script(start, len(opening["indent"]))
            case "yaml":
                return self._yaml(start, opening.start())
            case "dockerfile" if lines := re.compile(_DOCKERFILE).match(self.text, start):
                return "dockerfile", lines.end()
        return None, opening.end()

    def pieces(self) -> Iterator[Piece]:
        """Yield the pieces in order. What lies between the known ones is "other"."""
        start = taken = count = 0
        while count < limits.PARTS_A_PASTE and (opening := _START.search(self.text, start)):
            kind, end = self._next(opening)
            start = max(end, opening.start() + 1)
            if kind:
                first = opening.start("object") if opening["object"] else opening.start()
                yield Piece("other", self.text[taken:first])
                yield Piece(kind, textwrap.dedent(self.text[first:end]))
                taken, count = end, count + 1
        yield Piece("other", self.text[taken:])


def find_pieces(text: str) -> Iterator[Piece]:
    return _Finder(text).pieces()

"""Sorts a paste into its parts. What no grammar claims is a log, or its author's own words."""

import html
import json
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from mmlab.core import limits
from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.read.paste.pieces import (
    PYTHON,
    Piece,
    command_end,
    find_pieces,
    is_sentence,
    line_end,
    value_end,
)
from mmlab.read.paste.prose import complains, leads_to_error, own_words, quoted_errors
from mmlab.read.text import check_opening, is_python

# Markup within a quoted string, such as a request's prompt, is the user's own text.
_STRING = r'(?P<string>(?<!\\)"(?:[^"\\\n]|\\.)*+")'
_PRE_TAGS = _STRING + r"|<pre>(?:<code[^<>\n]{0,80}>)?(?P<code>(?s:.*?))(?:(?:</code>)?</pre>|\Z)"
# A fence that shares its line with text. GitHub does not render it, but its author meant it.
_CROWDED_FENCE = (
    rf"(?m){_STRING}"
    r"|(?<=[^`\s>])[ \t]*+`{3}[ \t]*+$|(?<=: )`{3}(?:\w{1,20}$)?"
    r"""|^[ \t]*+`{3}(?!`|[ \t]?[\w+#.-]{0,20}(?: \w+="[^"\n]*")?[ \t]*+$)"""
)
_TAG = r"(?:<summary>.{0,300}?</summary>|</?(?:details|summary|p|br|b|code|div)\b[^<>\n]{0,40}>)"
_MARKUP = rf"(?ms)^[ \t]*+(?:<!--.*?(?:-->|\Z)|(?:{_TAG}[ \t]*+)++)|</details>$"
_INLINE_COMMAND = (
    r"(?<![\w/.-])(?:[A-Z][A-Z\d_]+=\S+ +){0,9}"
    rf"(?:vllm serve |{PYTHON} -m vllm\.|docker run |curl )"
)
_INLINE_REQUEST = r"""\{\s*(?:"model": ?"[^"\n]*",\s*)?"messages"\s*:"""
_TITLE = r"\A\s*#{1,2} +([^\[\n].{9,300})(?:\n\n|\s*\Z)|(?m:^[# ]{2,6}(\[\w{3,12}\].+))"
# A heading may hold the only error. The headings of vLLM's issue form have three #.
_HEADING = r"(?m)^#{1,2} +(?:\[\w+\]:? *)?(.{20,})"
_ERROR_COMMENT = r"(?m)^[ \t]*# *([\w.]+(?:Error|Exception): .+)"
_SPACE_OR_STRING = r"""("(?:[^"\\\n]|\\.)*+"?|(?<!\w)'[^'\n]*+'?)|\xa0"""
# Among a log's lines, those without a stamp, which may be its author's own.
_UNSTAMPED = r"(?m)^(?![\s(\[{]|.{0,60}\d\d:\d\d|[\w.]*(?:Error|Exception|Warning):).+"
_PERSONAL = r"\b(?:I|[Mm]y)[ ']"


class _Block(NamedTuple):
    text: str
    is_code: bool


def _notebook_blocks(text: str) -> Iterator[_Block]:
    try:
        for cell in json.loads(text)["cells"]:
            yield _Block("".join(cell["source"]), cell["cell_type"] == "code")
            for output in cell.get("outputs", ()):
                printed = "".join(output.get("text", ""))
                yield _Block("\n".join(output.get("traceback", ())) or printed, True)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise MmlabError(say("paste.damaged-notebook")) from None


def _pre_as_fence(match: re.Match[str]) -> str:
    return match["string"] or f"\n```\n{html.unescape(match['code'])}\n```\n"


def _markdown_blocks(text: str) -> Iterator[_Block]:
    """Yield the fenced blocks and the text between them. An unclosed fence runs to the end."""
    if "<pre>" in text:
        text = re.sub(_PRE_TAGS, _pre_as_fence, text)
    if not re.search(r"```|(?m:^~~~)", text):
        yield _Block(re.sub(_MARKUP, "", text), False)
        return
    from markdown_it import MarkdownIt

    text = re.sub(_CROWDED_FENCE, lambda match: match["string"] or "\n```\n", textwrap.dedent(text))
    lines, taken = text.split("\n"), 0
    parser = MarkdownIt("zero").enable(["fence", "blockquote", "list", "code"]).disable("inline")
    for token in parser.parse(text):
        if token.type == "fence" and token.map:
            yield _Block(re.sub(_MARKUP, "", "\n".join(lines[taken : token.map[0]])), False)
            yield _Block(textwrap.dedent(token.content), True)
            taken = token.map[1]
    yield _Block(re.sub(_MARKUP, "", "\n".join(lines[taken:])), False)


def _inline_commands(text: str) -> Iterator[Piece]:
    """Yield the commands within sentences, as in "I start it with `vllm serve NAME`"."""
    end = 0
    for _ in range(limits.PARTS_A_PASTE):
        if not (opening := re.compile(_INLINE_COMMAND).search(text, end)):
            break
        start, closing = opening.start(), text.find("`", opening.end())
        if text[start - 1 : start] == "`" and closing > 0:
            command, end = text[start:closing], closing
        else:
            end = line_end(text, start)
            if not re.search(r"\s--?[A-Za-z]|\\$", text[start:end]):
                continue
            end = command_end(text, start) if text[end - 1] == "\\" else end
            command = text[start:end].removesuffix(".")
        if len(command.split()) > 2:
            yield Piece("shell", command)


def _inline_request(text: str) -> Iterator[Piece]:
    """Yield a request within a sentence, unless it may be the body of a curl command there."""
    opening = re.search(_INLINE_REQUEST, text)
    if opening and "curl " not in text and (end := value_end(text, opening.start())):
        yield Piece("request", text[opening.start() : end])


def _as_error(text: str) -> Piece:
    """Return words that their author calls an error as a log, though they name no exception."""
    return Piece("log", f"error: {' '.join(text[:2000].split())}")


def _words_in_log(text: str) -> Iterator[Piece]:
    """Yield the author's sentences, which stand between the lines of a log without fences."""
    lines = [line for line in re.findall(_UNSTAMPED, text) if is_sentence(line) or line[:2] == "# "]
    yield from _inline_commands("\n".join(lines))
    paragraphs = {paragraph.strip() for paragraph in text.split("\n\n")}

    def is_authors(line: str) -> bool:
        # A library's warning may complain too, but it opens no paste and leads up to nothing.
        leads_in = text.lstrip().startswith(line) or line.endswith(":") or not line.isascii()
        if re.search(_PERSONAL, line) or (leads_in and complains(line[:400])):
            return True
        return line in paragraphs and "above exception" not in line

    yield Piece("mention", "\n".join(lines))
    yield Piece("prose", "\n".join(filter(is_authors, lines)))


def _sort_rest(text: str, is_code: bool) -> Iterator[Piece]:
    """Sort what is no request, script, command or manifest: a log, prose, or neither."""
    if not text.strip():
        return
    from mmlab.read.log import looks_like_log  # slow to import, and a JSON case does not need it

    head = text[: limits.PROSE_CHARS]
    headings = "\n".join(re.findall(_HEADING, head))
    if headings and not is_code and looks_like_log(headings):
        yield Piece("log", headings)
    if not own_words(text):
        yield Piece("mention", "" if is_code else text)  # a heading may name the model
    elif looks_like_log(text):
        yield Piece("log", text)
        if not is_code:
            yield from _words_in_log(head)
    else:
        yield from _inline_commands(text)
        if not is_code:
            yield from _inline_request(text)
            yield from map(_as_error, quoted_errors(head))
        yield Piece("prose" if not is_code or re.search(_INLINE_COMMAND, text) else "other", text)


def _is_whole_script(text: str) -> bool:
    """Return whether all of a text is Python, which may hold fences and log lines in strings."""
    has_import = re.search(r"(?m)^(?:import \w|from [\w.]+ import )", text[: limits.LITERAL_CHARS])
    return bool(has_import) and is_python(text)


def _script_pieces(text: str) -> list[Piece]:
    errors = re.findall(_ERROR_COMMENT, text)
    return [Piece("script", text), *(Piece("log", error) for error in errors)]


def _is_start(piece: Piece) -> bool:
    return piece.kind == "shell" and bool(re.search(r"vllm +serve|-m +vllm\.", piece.text))


def _without_prompts(text: str) -> str:
    """Return a block without Python's >>>, or the # of root's shell before its one command."""
    if re.match(r"\s*>>> ", text):
        typed = re.findall(r"(?m)^(?:>>>|\.\.\.) ?(.*)", text)
        text = "\n".join([*typed, re.sub(r"(?m)^(?:>>>|\.\.\.).*", "", text)])
    if re.match(r"\s*# (?:vllm serve|curl|docker run) ", text) and "\n#" not in text:
        commands = re.findall(r"(?m)^\W*(?:vllm serve|curl|docker run) ", text)
        if len(commands) == 1:
            return text.replace("# ", "", 1)
    return text


def _sort_block(block: _Block) -> list[Piece]:
    text = _without_prompts(block.text)
    if _is_whole_script(text):
        return _script_pieces(text)
    pieces: list[Piece] = []
    starts: list[Piece] = []
    for piece in find_pieces(text):
        pieces += _sort_rest(piece.text, block.is_code) if piece.kind == "other" else [piece]
        if _is_start(piece):
            starts.append(piece)
    if len(starts) > 1 and any(piece.kind == "log" for piece in pieces):
        # In a terminal's history the last command counts. The log's reader sees where it begins.
        kept = [p for p in pieces if p is starts[-1] or not (_is_start(p) or p.kind == "log")]
        return [*kept, Piece("log", text)]
    return pieces


def sort_text(text: str) -> list[Piece]:
    """Return the parts of a paste in order."""
    check_opening(text)
    text = re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))
    # A web page gives code with non-breaking spaces. Those within quotes are the user's own text.
    if "\xa0" in text:
        text = re.sub(_SPACE_OR_STRING, lambda match: match[1] or " ", text)
    if _is_whole_script(text):
        return _script_pieces(text)
    pieces = []
    title = re.search(_TITLE, text[: limits.PROSE_CHARS])
    if title and complains(title[1] or title[2]):  # any other heading cannot matter
        pieces.append(Piece("prose", title[1] or title[2]))
    is_notebook = re.match(r'\s*\{\s*"(?:cells|nbformat|metadata)"', text) and '"cell_type"' in text
    for block in _notebook_blocks(text) if is_notebook else _markdown_blocks(text):
        added = [piece for piece in _sort_block(block) if piece.text.strip(" \t\n>")]
        is_unsorted = [piece.kind for piece in added] == ["other"]
        if pieces and is_unsorted and leads_to_error(pieces[-1].text):
            added = [_as_error(block.text)]
        pieces += added
        if len(pieces) >= limits.PARTS_A_PASTE:
            raise MmlabError(say("paste.too-many-parts", most=limits.PARTS_A_PASTE))
    return pieces

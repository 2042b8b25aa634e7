"""A value that a paste does not hold, such as a file's contents, marked where it stands in text."""

import re

# Private-use characters pass through JSON, YAML and the shell as ordinary letters.
UNKNOWN = re.compile("\uf8f0([^\uf8f0\uf8f1]*)\uf8f1")


def unknown(what: str) -> str:
    """`what` is the user's own name for it: a variable, or the expression."""
    plain = re.sub(r"""["'`\\\uf8f0\uf8f1]""", "", what[:200])
    return f"\uf8f0{' '.join(plain.split())[:60]}\uf8f1"


def unknowns_in(value: object) -> list[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple)):
        return [name for item in value for name in unknowns_in(item)]
    return UNKNOWN.findall(value) if isinstance(value, str) else []


def as_template(text: str) -> str:
    """Return a word as a Deployment keeps it: $NAME for a shell variable, $$ for a dollar sign."""
    template = ""
    pieces = UNKNOWN.split(text)
    for at, piece in enumerate(pieces):
        if at % 2 == 0:
            template += piece.replace("$", "$$")
        elif re.fullmatch(r"\$[A-Za-z_]\w*", piece):
            runs_on = re.match(r"\w", pieces[at + 1])
            template += f"${{{piece[1:]}}}" if runs_on else piece
        else:
            template += shown(unknown(piece)).replace("$", "$$")
    return template


def shown(text: str) -> str:
    """With each unknown as {its name}, or as the shell's own $NAME."""
    return UNKNOWN.sub(lambda found: found[1] if found[1][:1] == "$" else f"{{{found[1]}}}", text)

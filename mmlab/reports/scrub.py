"""Free text without its secrets, addresses and base64. Nothing here uses the network."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from mmlab.core.secrets import HIDDEN, redact
from mmlab.reports.vocabulary import own_names

# The patterns are ASCII, so that a Chinese letter ends a word as a space does.
_PEM = r"(?s)-----BEGIN [A-Z0-9 ]{1,40}-----.*?(?:-----END [A-Z0-9 ]{1,40}-----|\Z)"
_BASE64 = (
    r"(?:data:[\w/+.;=-]{0,80})?base64,[\w+/=%-]*(?:\r?\n[\w+/=]{16,})*"
    # With mixed case, which a row of one letter or digit lacks.
    r"|(?<![\w+/])(?=[\w+/]{0,200}[a-z])(?=[\w+/]{0,200}[A-Z])[\w+/]{60,}=*"
    r"(?:(?:\r?\n|\\n)(?:[\w+/]{16,}=*|[\w+/]+=+))*"
)
_URL = r"""\b(?:[a-zA-Z][\w+.-]{0,20}:(?:\\?/){2}|www\.)[^\s"'<>]*[^\s"'<>.,;:)\]\\]"""
_ENDINGS = "com|net|org|io|ai|co|dev|app|cloud|edu|gov|cn|de|uk|example|internal|local|svc|corp|lan"
_PLACES = (
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
    r"(?<![\w.])[1-9]\d{0,2}(?:\.\d{1,3}){3}(?!\w|\.\d)(?::\d+)?(?:/[!#-&(-~]*)?",
    r"(?i)(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:){1,6}:)[0-9a-f][0-9a-f:]{0,30}\b",
    rf"(?<![\w.-])(?:[\w-]{{1,63}}\.){{1,8}}(?:{_ENDINGS})(?![\w-]|\.\w)(?:[:/][!#-&(-~]*)?",
    r"(?<![\w.-])[a-z][\w.-]{2,80}:\d{4,5}\b(?:/[!#-&(-~]*)?",
    r"""(?<=['"])(?:~?/|[A-Za-z]:\\)[^'"\n]{1,300}[/\\][^'"\n]{1,200}(?=['"])""",
    r"""(?<![\w<>)\]/.])(?:~|\.{0,2})/[\w.@%+-]+[/.?][^\s"'<>),;]+""",
    r"""(?:\b[A-Za-z]:\\|(?<![\w\\])\\\\[\w.-]+\\)[^\s"'<>]+""",
    r"""\?[\w-]+=[^\s"'<>)]+""",
)
_VALUE = r"""(?:"[^"\n]{1,500}"|'[^'\n]{1,500}'|[^\s"',;\])}]+)"""
_LONG_VALUE = rf"""(?=["']?[^\s"',]{{6}}){_VALUE}"""
_IS = r"""\\?["'*`]{0,2}\s{0,3}[:=：](?:\*\*)?\s{0,3}\[?\\?"""
_SECRET = r"(?:token|secret|key|keys|passw(?:or)?d|pwd|auth|sig|signature|credentials?)"
# What stands before a secret, and the secret. Only the second is hidden.
_NAMED = (
    (rf"(?:authorization|cookie){_IS}[\"']?", r"""[^"'\n]+"""),
    (rf"(?:passw(?:or)?d|passphrase|secret|密码)(?:{_IS}| is )", _VALUE),
    (rf"{_SECRET}{_IS}", _LONG_VALUE),
    (rf"""--[\w-]{{0,30}}{_SECRET}["']?,?\s{{1,40}}(?:- )?""", rf"(?!--){_VALUE}"),
    (rf"""name{_IS}["']?[\w-]{{0,60}}{_SECRET}["']?,?\s{{1,40}}["']?value{_IS}""", _VALUE),
    (r"""(?<![\w-])(?:-u|--user)["']?,?[ =]?""", rf"(?=\S{{1,100}}:){_VALUE}"),
    (rf"\b(?:host|hostname|user|username){_IS}(?=[\"'])", _VALUE),
)
_PREFIXED = r"(?:hf_|gh[pousr]_|glpat-|[sr]k_(?:live|test)_|xai-)[\w-]{16,}"
_UUID = r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# An error names the user's files and machines in ways that prose does not.
_IN_ERRORS = (
    r"""['"][^'"\n]{1,200}\.[A-Za-z]\w{1,11}['"](?! (?:object|has))""",
    r"(?<![\w.@%+-])[\w.@%+-]{1,200}(?:/[\w.@%+=-]+)+",
    r"(?i)(?<![^\s(])[^\s(]{1,200}\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|heic|pdf|mp[34]|mov|avi|mkv"
    r"|webm|wav|flac|ogg|jsonl?|ya?ml|txt|csv|log|jinja|pem|key|gguf|safetensors|bin|pt|py)\b",
    r"(?<=\b[A-Z]{2})[A-Z0-9_]{0,60}=[^\s,;]+",
)
_WINDOW, _OVERLAP = 1000, 250  # some of the scanner's patterns are quadratic in the length


def _hide(pattern: str, text: str) -> str:
    return re.sub(pattern, HIDDEN, text, flags=re.ASCII)


def _hide_foreign(pattern: str, text: str) -> str:
    """mmlab's own links and file names stay."""

    def hidden(found: re.Match[str]) -> str:
        return found[0] if found[0].strip("'\"") in own_names() else HIDDEN

    return re.sub(pattern, hidden, text, flags=re.ASCII)


@cache
def _scanner() -> tuple[list[re.Pattern[str]], Any, Any]:
    """detect-secrets' patterns, without its engine, which would try each key on its service."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector
    from detect_secrets.plugins.high_entropy_strings import Base64HighEntropyString
    from detect_secrets.plugins.keyword import KeywordDetector

    plugins: list[Any] = list(get_mapping_from_secret_type_to_class().values())
    by_form = [plugin() for plugin in plugins if issubclass(plugin, RegexBasedDetector)]
    patterns = [pattern for plugin in by_form for pattern in plugin.denylist]
    return patterns, KeywordDetector(), Base64HighEntropyString()


def _scanned(text: str) -> Iterator[str]:
    patterns, keywords, entropy = _scanner()
    text = re.sub(r"[^\S\n]{2,}", " ", text)  # the scanner is cubic in a run of white space
    for start in range(0, len(text), _WINDOW - _OVERLAP):
        window = text[start : start + _WINDOW]
        for pattern in patterns:
            yield from (found[0].strip(' \n=:"') for found in pattern.finditer(window))
        for line in window.splitlines():
            if "'" in line or '"' in line:  # the detector looks for quoted values
                yield from keywords.analyze_string(line)
    for run in re.findall(r"[A-Za-z0-9+/_-]{20,}", text):
        is_name = max(map(len, re.split("[/_-]", run))) < 16  # HuggingFaceTB/SmolVLM-256M-Instruct
        if not is_name and entropy.calculate_shannon_entropy(run) > entropy.entropy_limit:
            yield run


def looks_random(word: str) -> bool:
    """Letters and digits mixed as no name mixes them. Gemma3ForCausalLM is a name."""
    digits, letters = re.findall(r"\d+", word), re.findall("[A-Za-z]", word)
    if len(word) < 12 or len(letters) < 3 or len(set(word)) < 4:
        return False
    changes_of_case = len(re.findall("[a-z][A-Z]", word))
    return len(digits) >= 3 or len("".join(digits)) >= 4 or changes_of_case > len(word) / 5


def _without_secrets(text: str) -> str:
    text = _hide(_UUID, _hide(_PREFIXED, text))
    for name, value in _NAMED:
        pattern = rf"({name})(?!\W{{0,2}}(?:hidden\]|None\b|<))(?:{value})"
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.ASCII | re.IGNORECASE)
    for secret in set(_scanned(text)):
        if len(secret) >= 4 and "hidden" not in secret:
            # A pattern may match only a key's beginning.
            text = _hide(rf"{re.escape(secret)}[\w+/=.-]*", text)
    random = {word for word in re.findall("[A-Za-z0-9]{12,}", text) if looks_random(word)}
    if not random:
        return text

    def hidden(found: re.Match[str]) -> str:
        return HIDDEN if random.intersection(re.split("[_+/-]", found[0])) else found[0]

    return re.sub(r"[\w+/-]+", hidden, text, flags=re.ASCII)


def without_addresses(text: str) -> str:
    """Without web, mail and network addresses, and paths."""
    parts = re.split(f"({_URL})", text, flags=re.ASCII)
    for at, part in enumerate(parts):
        if at % 2:
            parts[at] = _hide_foreign(_URL, part)
        else:
            for pattern in _PLACES:
                parts[at] = _hide(pattern, parts[at])
    return "".join(parts)


def scrub(text: str) -> str:
    """A prompt or an answer, as it may be published."""
    text = _hide(_BASE64, _hide(_PEM, text))
    return redact(_without_secrets(without_addresses(text)))


def scrub_error(text: str) -> str:
    """An error's line, which also loses the names of files and the values of variables."""
    text = scrub(text)
    for pattern in _IN_ERRORS:
        text = _hide_foreign(pattern, text)
    return text

"""Finds keys, tokens and passwords in text, and removes them. Nothing here uses the network.

`Secrets` is precise enough to run on a paste as it is read. `scrub` builds on it for text that is
to be published, and would rather hide too much.
"""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

HIDDEN = "[hidden]"
# vLLM's flags that take a secret, and the variable that stands for it in a printed command.
SECRET_FLAGS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}

_NAMES = (
    r"api[-_]?keys?|(?:hf|hub|access|auth|session|bearer|github|gh|id|refresh)[-_]?token|password"
    r"|passwd|secret(?:[-_]access)?(?:[-_]key)?|access[-_]key(?:[-_]id)?|credentials?"
    r"|(?-i:_TOKEN|_KEY)"
)
_SECRET_NAME = re.compile(rf"(?i)(?!allow)(?:.*(?:{_NAMES}|authorization|cookie|headers)|token)")

_QUOTE = r"""(?:\\{0,3}["'“”‘’])"""
_WORD = r"""[^\s"'“”‘’`,\])\\]"""
# What may stand between a flag and its value: quotes, commas, line breaks and YAML's dashes.
_GAP = r"""(?:\\n|[\s"'“”‘’,=\\]|[`^](?=\s)|-(?= )){1,80}+"""
_IS = rf"{_QUOTE}?[ \t]{{0,3}}[:=][ \t]{{0,3}}(?:\s{{0,40}}(?:\[|- )\s{{0,40}})?f?{_QUOTE}?"
_NO_VALUE = r"(?!--|\[?hidden|[<(\[]|(?:None|null|True|False|INFO|WARNING|ERROR|Traceback)\b)"
_VALUE = rf"""{_NO_VALUE}(?P<value>(?<=["'])[^"'\n\\,]{{1,200}}+(?=\\*["'])|{_WORD}++)"""
# --api-key takes several keys, on a command line and in a list.
_MORE_KEYS = (
    rf"(?P<more>(?:{_QUOTE}?,?\s{{1,40}}{_QUOTE}?(?=\w*[\d-])[A-Za-z][\w-]{{5,}}+(?!{_WORD}))*)"
)
_TOKENS = (
    r"(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|nvapi-|gsk_|glpat-|xai-)[\w-]{16,}"
    r"|[sr]k_(?:live|test)_[\w-]{16,}"
    r"|AKIA[0-9A-Z]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
)
# Each pattern marks a secret as "value". It is compiled and tried only for a text that has one of
# its hints, since compiling is slow and a request may hold many megabytes of base64.
_PLACES = (
    ("_ - akia aiza eyj", rf"(?a)\b(?P<value>{_TOKENS})"),
    ("key token password", rf"--(?:api[-_]key|hf[-_]token|token|password){_GAP}{_VALUE}"),
    ("key token passw secret credential", rf"(?i)(?:{_NAMES}){_IS}{_VALUE}"),
    ("value", rf"(?i)(?:{_NAMES}){_GAP}value{_IS}{_VALUE}"),
    ("getenv environ", rf"(?i)(?:getenv|environ\.get)\(.\w*(?:{_NAMES}).{_GAP}{_VALUE}"),
    ("environ", rf"(?i)environ\[.\w*(?:{_NAMES}).\]{_GAP}{_VALUE}"),
    (":-", rf"(?i)(?:{_NAMES}):-(?P<value>[^\s{{}}\"']+)\}}"),
    ("bearer", rf"(?i)\bbearer(?:\\n|[\s\\]){{1,40}}+{_NO_VALUE}(?P<value>{_WORD}{{3,}}+)"),
    (
        "authorization",
        rf"(?i)authorization{_IS}(?!bearer)(?:(?:basic|token|api-?key) )?+{_VALUE}",
    ),
    ("-u", rf"""(?<![\w-])(?:-[a-zA-Z]{{0,4}}u|--user)(?:{_GAP})?[\w.@-]{{0,80}}:{_VALUE}"""),
    ("@", r"://(?P<value>[^/\s@]{1,512})@"),
)
_KEY_LISTS = rf"(?i)api[-_]keys?(?:{_IS}|{_GAP}){_VALUE}{_MORE_KEYS}"
_VARIABLE = r"\$\{?(\w+).*|\{(\w+)\}|([A-Za-z_]\w*)"
_SIGNED_URL = r"""(\bhttps?://[^\s"'?#]{1,2048})\?[^\s"'\\]+"""
_HOME = r"(?:/(?:home|Users)/|[A-Za-z]:\\+Users\\+)[^/\\\s\"':]+"
_PLACEHOLDER = (
    r"(?i)password|anything|whatever|placeholder|required|optional|localhost|not[-_ ]?\w+"
    r"|api[-_]?key|os\..*|\d{1,7}|[a-z]{1,7}|.{0,5}"
)
_MOST_SECRETS = 200

# The patterns below are for `scrub`. They are matched as ASCII, so a Chinese letter ends a word.
_BLOBS = (
    r"(?s)-----BEGIN [A-Z0-9 ]{1,40}-----.*?(?:-----END [A-Z0-9 ]{1,40}-----|\Z)",
    r"(?:data:[\w/+.;=-]{0,80})?base64,[\w+/=%-]*(?:\r?\n[\w+/=]{16,})*",
    # Bare base64 has mixed case, unlike a long run of one letter or digit.
    r"(?<![\w+/])(?=[\w+/]{0,200}[a-z])(?=[\w+/]{0,200}[A-Z])[\w+/]{60,}=*"
    r"(?:(?:\r?\n|\\n)(?:[\w+/]{16,}=*|[\w+/]+=+))*",
    r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
)
_URL = r"""\b(?:[a-zA-Z][\w+.-]{0,20}:(?:\\?/){2}|www\.)[^\s"'<>]*[^\s"'<>.,;:)\]\\]"""
_DOMAINS = "com|net|org|io|ai|co|dev|app|cloud|edu|gov|cn|de|uk|example|internal|local|svc|corp|lan"
_URL_PATH = r"[!#-&(-~]*"
_LOCATIONS = {
    "email": r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
    "IPv4": rf"(?<![\w.])[1-9]\d{{0,2}}(?:\.\d{{1,3}}){{3}}(?!\w|\.\d)(?::\d+)?(?:/{_URL_PATH})?",
    "IPv6": r"(?i)(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:){1,6}:)[0-9a-f:]{1,31}\b",
    "host": rf"(?<![\w.-])(?:[\w-]{{1,63}}\.){{1,8}}(?:{_DOMAINS})(?![\w-]|\.\w)"
    rf"(?:[:/]{_URL_PATH})?",
    "host and port": rf"(?<![\w.-])[a-z][\w.-]{{2,80}}:\d{{4,5}}\b(?:/{_URL_PATH})?",
    "quoted path": r"""(?<=['"])(?:~?/|[A-Za-z]:\\)[^'"\n]{1,300}[/\\][^'"\n]{1,200}(?=['"])""",
    "Windows path": r"""(?:\b[A-Za-z]:\\|(?<![\w\\])\\\\[\w.-]+\\)[^\s"'<>]+""",
    "query": r"""\?[\w-]+=[^\s"'<>)]+""",
}
_PATH = r"""(?<![\w<>)\]/.])(?:~|\.{0,2})/[\w.@%+-]+[/.?][^\s"'<>),;]+"""
# Labels after which a log may have a harmless value, but prose probably has a secret.
_LABEL_END = r"""\\?["'*`]{0,2}\s{0,3}[:=：](?:\*\*)?\s{0,3}\[?\\?"""
_PROSE_VALUE = r"""(?:"[^"\n]{1,500}"|'[^'\n]{1,500}'|[^\s"',;\])}]+)"""
_LABELLED = (
    (rf"""(?:authorization|cookie){_LABEL_END}["']?""", r"""[^"'\n]+"""),
    (rf"(?:passw(?:or)?d|passphrase|secret|密码)(?:{_LABEL_END}| is )", _PROSE_VALUE),
    (
        rf"(?:token|keys?|pwd|_pass|auth|sig|signature){_LABEL_END}",
        rf"""(?=["']?[^\s"',]{{6}}){_PROSE_VALUE}""",
    ),
    (rf"""\b(?:host|hostname|user|username){_LABEL_END}(?=["'])""", _PROSE_VALUE),
)
_IN_ERRORS = {
    "quoted file": r"""['"][^'"\n]{1,200}\.[A-Za-z]\w{1,11}['"](?! (?:object|has))""",
    "relative path": r"(?<![\w.@%+-])/?[\w.@%+-]{1,200}(?:/[\w.@%+=-]+)+",
    "file": r"(?i)(?<![^\s(])[^\s(]{1,200}\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|heic|pdf|mp[34]"
    r"|mov|avi|mkv|webm|wav|flac|ogg|jsonl?|ya?ml|txt|csv|log|jinja|pem|key|gguf|safetensors|bin"
    r"|pt|py)\b",
    "variable's value": r"(?<=\b[A-Z]{2})[A-Z0-9_]{0,60}=[^\s,;]+",
}
_WINDOW, _OVERLAP = 1000, 250  # some of detect-secrets' patterns are quadratic in the length


def is_secret_name(name: str) -> bool:
    """Return whether a flag, variable or keyword of this name holds a secret."""
    return bool(_SECRET_NAME.fullmatch(name))


def _places(text: str) -> list[str]:
    """Return the patterns that are worth trying on a text."""
    lower = text.lower()
    return [pattern for hints, pattern in _PLACES if any(hint in lower for hint in hints.split())]


def _hide_match(match: re.Match[str]) -> str:
    if match["value"].startswith(("$", "{", "os.", "args.")):  # a variable's name is no secret
        return match[0]
    start, end = match.span("value")
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _assigned(name: str, text: str) -> list[str]:
    """Return the literal values that a shell or Python script gives to a variable."""
    pattern = rf"(?:(?<![\w.-])|(?<=\\n)){name}(?:=|(?:: str)? ?= ?(?={_QUOTE})){_QUOTE}?{_VALUE}"
    return [match["value"] for match in re.finditer(pattern, text)]


class Secrets:
    """The secret values that some texts give.

    A short or ordinary word, such as EMPTY, is hidden only where it stands as a secret. Any other
    value is hidden wherever it recurs.
    """

    def __init__(self, *texts: str) -> None:
        self._values: set[str] = set()
        for name, value in os.environ.items():
            if len(value) >= 8 and is_secret_name(name):
                self.add(value)
        for text in texts:
            self.learn(text)

    def add(self, value: str) -> None:
        is_literal = not value.startswith(("$", "{", "/", "~")) and "\n" not in value
        has_room = len(self._values) < _MOST_SECRETS
        if is_literal and has_room and not re.fullmatch(_PLACEHOLDER, value):
            self._values.add(value)

    def learn(self, text: str) -> None:
        """Add the values that the text gives as secrets, directly or through a variable."""
        given = [match["value"] for place in _places(text) for match in re.finditer(place, text)]
        if not given:
            return
        for match in re.finditer(_KEY_LISTS, text):
            given += re.findall(r"[\w-]+", match["more"])
        for value in list(dict.fromkeys(given))[:_MOST_SECRETS]:
            variable = re.fullmatch(_VARIABLE, value)
            assigned = _assigned(variable[variable.lastindex or 0], text) if variable else []
            for secret in assigned or [value, value.partition(":")[2], value.strip("-.;}")]:
                self.add(secret)

    def hide(self, text: str) -> str:
        """Return the text without the learned values, or anything else that stands as a secret."""
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, HIDDEN)
        for place in _places(text):
            text = re.sub(place, _hide_match, text)
        return re.sub(_SIGNED_URL, rf"\1?{HIDDEN}", text)

    def hide_in_prompt(self, text: str) -> str:
        """Return a prompt without the keys that were given elsewhere. Its own words stay."""
        for value in sorted(self._values, key=len, reverse=True):
            if not value.isalpha() and value in text and value not in Secrets(text)._values:
                text = text.replace(value, HIDDEN)
        return text


def without_home(text: str) -> str:
    """Return the text with each home folder as ~."""
    text, home = re.sub(_HOME, "~", text), str(Path.home())
    return re.sub(rf"(?<![\w.]){re.escape(home)}(?!\w)", "~", text) if len(home) > 1 else text


def redact(text: str) -> str:
    """Return text that no reader has cleaned, such as a child's output, without its secrets."""
    hidden = Secrets(text).hide(text)
    return without_home(hidden.replace(f"://{HIDDEN}@", "://").replace(f"?{HIDDEN}", ""))


@cache
def _vendor_patterns() -> list[re.Pattern[str]]:
    """Return detect-secrets' patterns. Its engine is not used, since it tries keys online."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector

    plugins: Iterable[type] = get_mapping_from_secret_type_to_class().values()
    detectors = [plugin() for plugin in plugins if issubclass(plugin, RegexBasedDetector)]
    return [pattern for detector in detectors for pattern in detector.denylist]


def _hide_vendor_keys(text: str) -> str:
    keys = {
        match[0].strip(' \n=:"')
        for start in range(0, len(text), _WINDOW - _OVERLAP)
        for pattern in _vendor_patterns()
        for match in pattern.finditer(text[start : start + _WINDOW])
    }
    for key in keys:
        if len(key) >= 4 and "hidden" not in key:
            # A pattern may match only the start of a key.
            text = re.sub(rf"{re.escape(key)}[\w+/=.-]*", HIDDEN, text, flags=re.ASCII)
    return text


def _looks_random(word: str) -> bool:
    """Return whether letters and digits are mixed as in a key, and not as in Gemma3ForCausalLM."""
    if len(word) < 12 or len(re.findall("[A-Za-z]", word)) < 3 or len(set(word)) < 4:
        return False
    numbers = re.findall(r"\d+", word)
    case_changes = len(re.findall("[a-z][A-Z]", word))
    return len(numbers) >= 3 or len("".join(numbers)) >= 4 or case_changes > len(word) / 5


def _hide_if_random(run: re.Match[str]) -> str:
    return HIDDEN if any(map(_looks_random, re.split("[_+/-]", run[0]))) else run[0]


def _hide_private(pattern: str, text: str, is_public: Callable[[str], bool]) -> str:
    def hide(match: re.Match[str]) -> str:
        return match[0] if is_public(match[0].strip("'\"")) else HIDDEN

    return re.sub(pattern, hide, text, flags=re.ASCII)


def scrub(text: str, is_public: Callable[[str], bool] = lambda path: False) -> str:
    """Return a prompt or an answer without keys, random words, base64, URLs, hosts and paths."""
    secrets = Secrets(text)
    for pattern in (*_BLOBS, _URL, *_LOCATIONS.values()):
        text = re.sub(pattern, HIDDEN, text, flags=re.ASCII)
    text = _hide_private(_PATH, text, is_public)
    for label, value in _LABELLED:
        pattern = rf"({label})(?!\W{{0,2}}(?:hidden\]|None\b|<))(?:{value})"
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.ASCII | re.IGNORECASE)
    text = _hide_vendor_keys(secrets.hide(text))
    return without_home(re.sub(r"[\w+/-]{12,}", _hide_if_random, text, flags=re.ASCII))


def scrub_error(text: str, is_public: Callable[[str], bool]) -> str:
    """Scrub an error line, and also hide variables' values and file names that are not public."""
    text = scrub(text, is_public)
    for pattern in _IN_ERRORS.values():
        text = _hide_private(pattern, text, is_public)
    return text

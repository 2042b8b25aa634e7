"""A case: all that is known of one request and the server that gets it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import SYMPTOMS, Finding
from mmlab.core.log import Failure, Stall
from mmlab.core.request import Request

# Whose parser gets the flags. "other" is a wrapper or a config, with spellings of its own.
Launcher = Literal["vllm serve", "module", "LLM", "other"]


@dataclass(frozen=True)
class Flag:
    """One flag as it was typed, or one keyword of LLM(...)."""

    spelling: str  # "--max_model_len", "-tp", "--mm-processor-kwargs.max_pixels"
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        return (" " if self.spelling.startswith("-") else "=").join((self.spelling, *self.values))


@dataclass(frozen=True)
class Understood:
    """What was read from a paste. Its text is the user's, without keys and tokens."""

    parts: tuple[str, ...] = ()  # "a Python script (lines 3 to 20)"
    launcher: Launcher = "other"
    flags: tuple[Flag, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)  # what the command or script sets
    served_names: tuple[str, ...] = ()  # by which a request may name the model
    collect_env: str = field(default="", repr=False)
    traceback: str = field(default="", repr=False)  # the first one
    assumed: tuple[str, ...] = ()  # sentences
    unread: tuple[str, ...] = ()  # each follows "Not checked: "
    # By flag, the name of a value that the paste does not hold.
    unknown_flags: dict[str, str] = field(default_factory=dict)


FIXES = {
    "released": "vLLM as released",
    "pr": "with the fix of PR 17074",
    "complete": "with the complete fix",
}


@dataclass(frozen=True)
class Log:
    """A log, a traceback or collect_env's output, and the facts in it."""

    lines: tuple[str, ...] = ()  # from the last start on, without their prefixes
    vllm: str | None = None
    transformers: str | None = None
    gpu: str | None = None
    use_v1: bool | None = None
    command: str | None = None
    flags: dict[str, Any] | None = None
    failures: tuple[Failure, ...] = ()
    remarks: str = ""  # the lines that belong to no failure, and have no level below ERROR
    warnings: str = ""
    environment: str = ""  # collect_env's output
    is_given: bool = False
    is_understood: bool = False
    is_shortened: bool = False
    lists_all_flags: bool = False  # it has vLLM's line of non-default arguments
    has_started: bool = False  # the last start got as far as taking requests
    stall: Stall | None = None


@dataclass(frozen=True)
class Client:
    """How a paste sends its request. A field is None where the paste does not show it."""

    # "written" is a body with no client around it, which may use mmlab's own short forms.
    route: Literal["written", "http", "LLM.chat", "LLM.generate"] = "written"
    url: str | None = None  # with the endpoint's path, also where an SDK adds that
    method: str | None = None
    headers: dict[str, str] | None = None  # lower-case names, defaults too; no secret's value
    sends_key: bool | None = None
    key_matches: bool | None = None  # whether it is the key of the paste's serve command
    json_error: str = ""  # why the body, as it is sent, is not valid JSON
    sdk_keywords: tuple[str, ...] = ()  # passed to the OpenAI SDK itself, not in extra_body
    sampling_keywords: tuple[str, ...] = ()  # of SamplingParams(...)
    call_keywords: tuple[str, ...] = ()  # of LLM.chat(...) or LLM.generate(...)
    body_keys: tuple[str, ...] = ()  # at the top of the body as it is sent; "**" for unknown ones


@dataclass(frozen=True)
class Case:
    request: Request | None
    deployment: Deployment
    log: Log = Log()
    knows_flags: bool = True  # False where no command or log said how vLLM was started
    # Where the text is only counted: its tokens before each image and after the last.
    gaps: tuple[int, ...] | None = None
    fix: str = "released"  # which code handles Gemma 3's newlines
    tokenizer: str = "auto"
    trust_remote_code: bool = False  # the user's own word; a pasted flag never sets it
    reading: Understood = field(default_factory=Understood)
    prose: str = ""  # what an issue says in words
    # Where the paste shows the messages going to vLLM. "flat image_url" lacks its inner "url".
    sent_part_types: tuple[str, ...] = ()
    others: tuple["Case", ...] = ()  # for a paste's further requests and commands
    symptom: str | None = None  # as the user states it, or else as the prose tells it
    client: Client = field(default_factory=Client)
    published_ports: dict[int, int] | None = None  # a container's, from the host's to its own
    unreadable_flags: dict[str, str] = field(default_factory=dict)  # why each value is left out
    input_findings: tuple[Finding, ...] = ()  # what is wrong with the paste as it was typed

    def __post_init__(self) -> None:
        if self.symptom not in (None, *SYMPTOMS):
            raise MmlabError(f"symptom is hangs, empty or repeats, not {clip(self.symptom)}.")
        if self.fix not in FIXES:
            raise MmlabError(f"fix is released, pr or complete, not {clip(self.fix)}.")
        if self.tokenizer not in ("auto", "outline", "model"):
            raise MmlabError(f"tokenizer is auto, outline or model, not {clip(self.tokenizer)}.")


def spread(text_tokens: int, images: int) -> tuple[int, ...]:
    """Return gaps for text whose place is not known: half before the images, half after."""
    return (text_tokens - text_tokens // 2, *[0] * (images - 1), text_tokens // 2)

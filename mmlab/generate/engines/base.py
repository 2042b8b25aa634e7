"""The interface that all engines share, and the result of one generation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.progress import Report, reporting, silent
from mmlab.core.request import Request
from mmlab.core.result import Basis, Result
from mmlab.generate.engines.body import body_settings, read_body
from mmlab.generate.engines.settings import MODEL_DEFAULTS, Settings
from mmlab.read.generations import all_said

UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Generation(Result):
    """One answer of a model."""

    settings: Settings
    text: str
    finish_reason: str  # the engine's own ("stop", "length"), "stalled", "error" or "unfinished"
    token_ids: tuple[int, ...] = field(default=(), repr=False)
    prompt_tokens: int | None = None
    image_tokens: int | None = None  # the image embeddings among the prompt tokens
    # The job's own work, whatever ran beside it. Locally: its whole encoding and prefill, and an
    # equal share of each step. On a server: its share of the time in flight, by tokens.
    seconds: float | None = field(default=None, compare=False)
    finite: bool | None = None  # whether all logits were finite; None if the engine does not say
    error: str | None = None
    # With logprobs=True, one entry per token, from the distribution before any setting applies:
    pieces: tuple[str, ...] = field(default=(), repr=False)
    logprobs: tuple[float, ...] = field(default=(), repr=False)
    entropies: tuple[float, ...] = field(default=(), repr=False)
    top_logprobs: tuple[dict[str, float], ...] = field(default=(), repr=False)
    mean_logprob: float | None = None  # of the answer's tokens, under that same distribution
    reasoning: str = field(default="", repr=False)
    tool_calls: tuple[dict[str, str], ...] = ()  # each has a "name" and "arguments"
    token_ends: tuple[int, ...] = field(default=(), repr=False)  # offsets into `full_text`
    # The request's text, for the label of an answer that stands alone. `generate` sets it.
    prompt: str | None = field(default=None, repr=False, compare=False)

    @property
    def failed(self) -> bool:
        return self.finish_reason in ("stalled", "error")

    @property
    def full_text(self) -> str:
        """The reasoning, the text and the tool calls together."""
        return all_said(self.reasoning, self.text, self.tool_calls)

    @property
    def summary(self) -> str:
        return self.error or self.text


Job = tuple[Request, Settings]
Results = Iterator[tuple[int, Generation]]  # each job's index and answer, in order of finishing
Snapshots = dict[int, Callable[[], Generation]]  # for each started job, gives its answer so far


def as_overflow(answer: Generation) -> Generation:
    """Return an error in place of an answer whose logits were not finite."""
    failed = Generation(answer.basis, answer.settings, "", "error", error=say("engines.overflow"))
    return replace(
        failed, finite=False, prompt_tokens=answer.prompt_tokens, image_tokens=answer.image_tokens
    )


def likeliest_first(logprobs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the logprobs by their token's text. Of two with one text, the likelier is kept."""
    ordered: dict[str, float] = {}
    for text, logprob in sorted(logprobs, key=lambda pair: -pair[1]):
        ordered.setdefault(text, logprob)
    return ordered


def with_notes(basis: Basis, *notes: str) -> Basis:
    """Return the basis with these assumptions added, each of them once."""
    return replace(basis, assumptions=tuple(dict.fromkeys((*basis.assumptions, *notes))))


def report_part(report: Report, done: int, size: int, total: int) -> Report:
    """Return a progress report for the `size` items that follow the first `done` of `total`."""
    return lambda text, fraction: report(text, (done + size * (fraction or 0)) / total)


class Engine(ABC):
    """Something that answers requests: a local model, a server or a recording."""

    basis: Basis
    deployment: Deployment  # as far as it is known
    device: str | None = None  # set only for a model in this process
    quantization: str | None = None  # likewise
    is_server = False

    @abstractmethod
    def run(
        self, jobs: Sequence[Job], report: Report = silent, snapshots: Snapshots | None = None
    ) -> Results:
        """Answer each request with its settings, adding the started jobs to `snapshots`.

        When a job starts, `as_sent` gives its request, so few scaled images exist at once.
        """

    def run_one(self, request: Request, settings: Settings, report: Report = silent) -> Generation:
        return dict(self.run([(request, settings)], report))[0]

    def generate(
        self, request: Any, *, images: Any = None, progress: Report | bool = False, **settings: Any
    ) -> Generation:
        """Answer messages, a request body or a raw prompt. `settings` override the body's."""
        request = read_body(request, images)
        with reporting(progress) as report:
            answer = self.run_one(request, Settings.of(body_settings(request) | settings), report)
        if answer.finish_reason == "error":
            raise MmlabError(answer.summary)
        return replace(answer, prompt=request.text)

    def model_defaults(self) -> dict[str, Any] | None:
        """Return what vLLM uses for settings that a request omits, or None if only it knows."""
        return None

    def with_defaults(self, values: dict[str, Any]) -> Settings:
        """Return settings with these values, and the model's own defaults for the rest."""
        defaults = self.model_defaults()
        if defaults is not None:
            return Settings.of(defaults | values)
        unset = tuple(name for name in MODEL_DEFAULTS if name not in values)
        return replace(Settings.of(values), unset=unset)

    @abstractmethod
    def prompt_ids(self, request: Request) -> list[int]:
        """Return the token ids that the model would get."""

    def prompt_length(self, request: Request) -> int | None:
        """Return the number of prompt tokens, or None if the engine does not count them."""
        return len(self.prompt_ids(request))

    @abstractmethod
    def score(self, ids: Sequence[int]) -> list[float]:
        """Return the logprob of each id after the first, given the ids before it."""

    @abstractmethod
    def special_ids(self) -> dict[str, list[int]]:
        """Return the "stop" ids, and the "bos" id if every prompt should start with one."""

    def with_fault(self, name: str) -> "Engine":
        """Return the same model with a fault injected. This engine is not changed."""
        raise MmlabError("A fault cannot be injected into a server. Use a model from mmlab.load.")

    def with_ids(self, ids: Sequence[int]) -> "Engine | None":
        """Return an engine that runs these ids with a request's images, or None if it cannot."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free the engine's memory, connections and processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "\n".join((str(self.basis), *self.basis.assumptions))


def require_engine(engine: Any) -> Engine:
    """Return the engine, or say how to make one."""
    if not isinstance(engine, Engine):
        what = clip(engine) if isinstance(engine, str) else f"A {type(engine).__name__}"
        raise MmlabError(
            f"{what} is not an engine. Make one with mmlab.load(name), "
            "mmlab.load(model, processor) or mmlab.connect(url)."
        )
    return engine

"""The words and tones of outcomes, and the one headline that every view of a case carries."""

from mmlab.show import blocks as b

# What vLLM does with a request, calculated or measured, and how its ids compare.
OUTCOMES = {
    "ok": b.Status("good", "runs"),
    "hang": b.Status("bad", "hangs"),
    "rejected": b.Status("bad", "rejected"),
    "error": b.Status("bad", "error"),
    "not checked": b.Status("info", "not checked"),
    "float16": b.Status("bad", "float16"),
    "no local attention": b.Status("bad", "no local attention"),
    "drift": b.Status("warn", "drift"),
    "same": b.Status("good", "same"),
    "differs": b.Status("warn", "differs"),
}
_CAUSES = {
    "encoder-hang": "hangs",
    "encoder-rejected": "rejected: over the budget",
    "context-overflow": "rejected: over max_model_len",
    "image-size-rejected": "rejected by the processor",
    "too-many-images": "rejected: too many images",
    "request-kwargs-refused": "rejected: mm_processor_kwargs",
    "modality-unsupported": "rejected: unsupported modality",
    "media-too-large": "rejected: too many bytes",
    "flag-missing": "rejected: tools need flags",
}


def cause_status(cause: str | None) -> b.Status:
    """Return a short label for the finding code that stops a request, or for None."""
    if cause is None:
        return b.Status("good", "fits")
    if cause == "not-checked":
        return OUTCOMES["not checked"]
    return b.Status("bad", _CAUSES.get(cause, f"fails: {cause}"))

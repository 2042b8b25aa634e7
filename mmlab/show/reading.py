"""What mmlab understood of a paste, and what it did not."""

from collections import Counter
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.case import Understood
from mmlab.core.deployment import Deployment
from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.show import blocks as b

_MAX_LENGTH = 400


def _content(request: Request) -> str:
    if request.messages:
        roles = ", ".join(message.role for message in request.messages)
        what = f"{counted(len(request.messages), 'message')} ({b.shorten(roles, 80)})"
    else:
        what = "a raw prompt"
    media = Counter(f"{medium.modality} {medium}" for medium in request.media)
    named = [name if count == 1 else f"{count} × {name}" for name, count in media.items()]
    return "; ".join([what, *named, *request.unjudged])


def _flags(reading: Understood, deployment: Deployment) -> str:
    variables = [f"{name}={value}" for name, value in deployment.variables().items()]
    flags = " ".join(map(str, reading.flags)) or deployment.spell(deployment.flags())
    return " ".join([*variables, flags]).strip()


def understood(diagnosis: Diagnosis) -> dict[str, Any]:
    """Return what was understood, for `--json`."""
    reading, deployment = diagnosis.reading or Understood(), diagnosis.deployment
    named = {
        key: getattr(deployment, key) or None for key in ("model", "vllm", "transformers", "gpu")
    }
    return named | {
        "parts": reading.parts,
        "flags": _flags(reading, deployment),
        "request": diagnosis.request and _content(diagnosis.request),
        "unread": reading.unread,
    }


def reading_blocks(diagnosis: Diagnosis) -> list[b.Block]:
    reading, deployment = diagnosis.reading, diagnosis.deployment
    if reading is None or not reading.parts:
        return []
    facts = [
        deployment.model or "no model",
        f"vLLM {deployment.vllm}" if deployment.vllm else "no release",
        deployment.transformers and f"transformers {deployment.transformers}",
        deployment.gpu or "no GPU named",
    ]
    lines = {
        "Read": "; ".join(reading.parts),
        "Understood": " · ".join(filter(None, facts)),
        "Flags": _flags(reading, deployment),
        "Request": _content(diagnosis.request) if diagnosis.request else "",
        "Not understood": " ".join(piece[0].upper() + piece[1:] for piece in reading.unread),
    }
    return [b.Line(label, b.shorten(text, _MAX_LENGTH)) for label, text in lines.items() if text]

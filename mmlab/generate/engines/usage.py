"""What a request used on a server: its image tokens, and its share of the server's time."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from mmlab.core.request import Request

_SHORTEST_IMAGE = 3  # in tokens. A chat template may well repeat a token once.


def find_image_token(request: Request, prompt_ids: Sequence[int]) -> int | None:
    """Return the id that stands for an image embedding, if this prompt shows it.

    vLLM writes an image as runs of that id. The longest run is an image's, unless the request has
    other media, or its text repeats something as often.
    """
    runs = ((len(list(run)), token) for token, run in groupby(prompt_ids))
    length, token = max(runs, default=(0, None))
    if request.clips or length < _SHORTEST_IMAGE:
        return None
    repeat = re.compile(rf"(.{{1,64}}?)\1{{{length - 2}}}", re.DOTALL)  # its first may differ
    return None if any(repeat.search(part.text) for part in request.parts) else token


@dataclass
class Span:
    """When a request was sent, got its first token and ended, by the monotonic clock."""

    sent: float = field(default_factory=time.monotonic)
    first_token: float = math.inf
    ended: float = math.inf
    prompt_tokens: int | None = None


def share_of_time(own: Span, spans: Sequence[Span]) -> float:
    """Return the seconds that a finished request took, less the part of those that ran beside it.

    Each moment is divided as vLLM fills a step: a request counts with its prompt's tokens until its
    answer begins, and with one token after that. `spans` includes `own`.
    """
    times = np.array([(span.sent, span.first_token, span.ended) for span in spans])
    prompts = np.array([[span.prompt_tokens or own.prompt_tokens or 1] for span in spans])
    moments = np.unique(times.clip(own.sent, own.ended))
    has_sent, has_begun, has_ended = times.T[:, :, None] <= moments[:-1]
    tokens = np.where(has_begun, 1, prompts) * (has_sent & ~has_ended)
    own_tokens = np.where(own.first_token <= moments[:-1], 1, own.prompt_tokens or 1)
    return float((np.diff(moments) * own_tokens / tokens.sum(0)).sum())

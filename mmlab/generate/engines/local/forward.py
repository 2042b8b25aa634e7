"""Runs a prompt and a given answer through the model once, and reads off what happened."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mmlab.core import limits
from mmlab.core.errors import MmlabError
from mmlab.core.request import Request
from mmlab.generate.engines.local.encoding import Inputs, with_answer
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.sampling import Sampler
from mmlab.generate.engines.settings import RESOLUTION_SETTINGS, Settings

POSITIONS_AT_ONCE = 32
_QUERIES_AT_ONCE = 128
_NO_EFFECT_ON_GREEDY = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "ignore_eos",
    *RESOLUTION_SETTINGS,
}
_MEDIA_IDS = ("image_token_id", "video_token_id", "audio_token_id", "vision_start_token_id")


class ImageAttention:
    """The attention that the answer's positions pay to the image tokens, summed layer by layer."""

    def __init__(self, image_positions: Tensor, first_query: int, queries: int) -> None:
        self._image_positions, self._first_query = image_positions, first_query
        self._total = torch.zeros(queries, len(image_positions))
        self._layers = 0

    def add_layer(self, query: Tensor, keys: Tensor, mask: Tensor, scale: float) -> None:
        keys = keys[0, :, None].float().mT  # [groups of heads, 1, head_dim, keys]
        key_positions = torch.arange(keys.shape[3], device=keys.device)
        image_positions = self._image_positions.to(keys.device)
        for start in range(0, len(self._total), _QUERIES_AT_ONCE):
            total = self._total[start : start + _QUERIES_AT_ONCE]
            rows = key_positions[self._first_query + start :][: len(total)]
            from_end = rows - len(key_positions)  # Gemma 4's last layers skip the prompt's queries
            scores = query[0, :, from_end].float().unflatten(0, (len(keys), -1)) @ keys * scale
            weights = scores.masked_fill_(~mask[0, 0, from_end], -math.inf).softmax(3)
            total += weights.mean((0, 1))[:, image_positions].cpu()
        self._layers += 1

    def mean(self) -> Tensor | None:
        """Return [answer, image tokens], averaged over layers and heads, if any layer ran."""
        return self._total / self._layers if self._layers else None


_WATCHER: ContextVar[ImageAttention] = ContextVar("watcher")


def _watched_attention(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any
) -> Any:
    scale = options.get("scaling") or query.shape[3] ** -0.5
    _WATCHER.get().add_layer(query, keys, mask, scale)
    return sdpa_attention_forward(module, query, keys, values, mask, **options)


def _whole_mask(*args: Any, **options: Any) -> Any:
    """Return the mask even where it is only causal: without one, fewer queries are misaligned."""
    return sdpa_mask(*args, **options | {"allow_is_causal_skip": False})


transformers.AttentionInterface.register("mmlab_watched", _watched_attention)
transformers.AttentionMaskInterface.register("mmlab_watched", _whole_mask)


@contextmanager
def _watching(model: Any, watcher: ImageAttention) -> Iterator[None]:
    """Show the language model's attention to the watcher, if it is of the plain kind."""
    config = model.config.get_text_config()
    is_plain = not getattr(config, "attn_logit_softcapping", None) and model._supports_sdpa
    if not (is_plain and model._can_set_attn_implementation()):
        yield
        return
    original, config._attn_implementation = config._attn_implementation, "mmlab_watched"
    context = _WATCHER.set(watcher)
    try:
        yield
    finally:
        config._attn_implementation = original
        _WATCHER.reset(context)


@contextmanager
def _as_plain_tokens(model: Any, inputs: Inputs, answer_start: int) -> Iterator[Inputs]:
    """Keep the model from taking an image token in the answer for the place of another image."""
    ids = inputs["input_ids"]
    media_ids = [getattr(model.config, name, None) or -1 for name in _MEDIA_IDS]
    is_media = torch.isin(ids, ids.new_tensor(media_ids))
    is_media[:, :answer_start] = False
    if not is_media.any():
        yield inputs
        return

    def embed_true_ids(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (torch.where(is_media, ids, args[0]),) if args[0].shape == ids.shape else args

    with model.get_input_embeddings().register_forward_pre_hook(embed_true_ids):
        yield inputs | {"input_ids": ids.masked_fill(is_media, 0)}


def encode_for_answer(
    engine: LocalEngine, request: Request, settings: Settings, answer: Sequence[int]
) -> Inputs:
    """Return the prompt's inputs, after checking that the model can read this answer to it."""
    if len(answer) > limits.ANSWER_TOKENS:
        raise MmlabError(
            f"The answer has {len(answer):,} tokens, and the limit is {limits.ANSWER_TOKENS:,}. "
            "Give its beginning."
        )
    vocab_size = engine.model.config.get_text_config().vocab_size
    if not all(0 <= token < vocab_size for token in answer):
        raise MmlabError(
            f"The answer has an id outside the vocabulary of {vocab_size:,} tokens. If it is from "
            "another model, give its text."
        )
    limited = Settings(max_tokens=max(1, len(answer)), logit_bias=settings.logit_bias)
    return engine.encode(request, [limited])


def answer_logits(
    engine: LocalEngine,
    inputs: Inputs,
    answer: Sequence[int],
    watcher: ImageAttention | None = None,
) -> Tensor:
    """Return the logits from which each of the answer's tokens was chosen, and those after it."""
    model, rows = engine.model, len(answer) + 1
    options: dict[str, Any] = {"use_cache": False}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = rows
    with engine.running():
        whole = engine.to_device(with_answer(inputs, answer))
        with (
            torch.inference_mode(),
            _as_plain_tokens(model, whole, inputs["input_ids"].shape[1]) as whole,
            _watching(model, watcher) if watcher else nullcontext(),
        ):
            return engine.checked(model(**whole, **options).logits[0, -rows:])


def logprobs_before(logits: Tensor) -> Iterator[Tensor]:
    """Yield the logprobs in chunks of positions, since a float32 copy of them all is large."""
    for chunk in logits.split(POSITIONS_AT_ONCE):
        yield chunk.float().log_softmax(1)


def logprobs_after(
    engine: LocalEngine,
    settings: Settings,
    prompt: list[int],
    answer: Sequence[int],
    logits: Tensor,
) -> Iterator[Tensor]:
    """Yield the same chunks after the settings, at temperature 1 for greedy decoding."""
    if settings.greedy and settings.changed().keys() <= _NO_EFFECT_ON_GREEDY:
        yield from logprobs_before(logits)
        return
    length = max(len(logits), settings.min_tokens)
    settings = replace(settings, max_tokens=length, stop=(), logprobs=False)
    sampler = Sampler([engine.new_row(settings, prompt)], logits.shape[1], logits.device)
    tokens = chain(answer, [0])  # nothing follows the last position
    for chunk in logits.split(POSITIONS_AT_ONCE):
        yield torch.stack([sampler.follow(row[None], next(tokens)) for row in chunk])

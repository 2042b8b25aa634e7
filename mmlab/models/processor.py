"""Counts image tokens by running any model's own Hugging Face processor, once per size."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.media import blank
from mmlab.core.messages import say
from mmlab.core.progress import reporting
from mmlab.models.family import CostGrid, Family, Ints
from mmlab.models.processor_clips import Expansion, embedding_id, expand, marker_for, part_for
from mmlab.models.tokenizers import ProcessorTokenizer, Tokenizer

_PROBE_SIZE = (448, 448)


@lru_cache(maxsize=8192)
def _expand_image(family: "ProcessorFamily", width: int, height: int) -> Expansion:
    try:
        image = blank(width, height)
    except MmlabError as too_large:
        return str(too_large)
    return expand(family.processor, family.marker, family.kwargs, images=[image])


@dataclass(frozen=True)
class ProcessorFamily(Family):
    """A model without a formula."""

    processor: Any = field(default=None, repr=False)
    image_token: str = field(default="", repr=False)
    kwargs: str = field(default="{}", repr=False)  # as JSON, to be hashable

    @property
    def marker(self) -> str:
        return self.image_token

    @cached_property
    def embedding_token(self) -> str:
        if not self.marker:
            return ""
        probe = _expand_image(replace(self, kwargs="{}"), *_PROBE_SIZE)
        return str(self.processor.tokenizer.convert_ids_to_tokens(embedding_id(probe, "image")))

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        if part_for(self.processor, modality) and marker_for(self.processor, modality):
            return True
        # For a model with remote code, vLLM often has its own processor, which accepts more.
        is_stock = type(self.processor).__module__.startswith("transformers.")
        return False if is_stock and not any(modality in key for key in config) else None

    def own_tokenizer(self) -> Tokenizer:
        return ProcessorTokenizer(self.processor.tokenizer)

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        merged = json.loads(self.kwargs) | dict(kwargs)
        return replace(self, kwargs=json.dumps(merged, default=str)) if kwargs else self

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        return []

    def notes(self) -> tuple[str, ...]:
        return (say("models.counted-by-processor"),)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        widths, heights = np.broadcast_arrays(width, height)
        embedding = self.processor.tokenizer.convert_tokens_to_ids(self.embedding_token)
        counts = np.zeros((2, widths.size), np.int64)
        with reporting(widths.size > 8) as report:
            for index, size in enumerate(zip(widths.flat, heights.flat, strict=True)):
                report("Running the processor", index / widths.size)
                if not isinstance(ids := _expand_image(self, int(size[0]), int(size[1])), str):
                    counts[:, index] = ids.count(embedding), len(ids)
        embeddings, length = counts.reshape(2, *widths.shape)
        return CostGrid(np.sign(length), np.sign(length), embeddings, length)

    def refusal(self, width: int, height: int) -> str:
        error = _expand_image(self, width, height)
        assert isinstance(error, str)
        return error

    def expansion(self, width: int, height: int) -> str:
        return self.own_tokenizer().decode(self.expansion_ids(width, height, self.own_tokenizer()))

    def expansion_ids(self, width: int, height: int, tokenizer: Tokenizer) -> list[int]:
        return list(map(int, _expand_image(self, width, height)))


def _image_token(processor: Any, config: Mapping[str, Any]) -> str:
    if not hasattr(processor, "image_processor") and part_for(processor, "audio"):
        return ""  # an audio-only model
    if marker := marker_for(processor, "image"):
        return marker
    token = config.get("image_token_id") or config.get("image_token_index")
    if token is None:
        raise NotCovered(say("models.no-image-token"))
    return str(processor.tokenizer.convert_ids_to_tokens(token))


@lru_cache(maxsize=8)
def load_processor(
    folder: Path, signature: str, trust_remote_code: bool
) -> tuple[ProcessorFamily, dict[str, Any]]:
    """Return the family, and the text config with its class's defaults filled in."""
    try:
        import transformers
    except ImportError as error:
        raise NotCovered(say("models.needs-transformers")) from error
    options = {"trust_remote_code": trust_remote_code}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, **options)
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        family = ProcessorFamily(processor, _image_token(processor, config.to_dict()))
    except NotCovered:
        raise
    except Exception as error:  # each processor class fails in its own way
        reason = " ".join(str(error).split())[:200]
        raise NotCovered(say("models.processor-does-not-load", reason=reason)) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    return family, config.get_text_config().to_dict()

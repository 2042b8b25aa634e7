"""Any model, through its own Hugging Face processor: each size is really processed, once."""

import json
import warnings
from collections import Counter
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
from mmlab.models.processor_clips import marker_for, part_for
from mmlab.models.tokenizers import ProcessorTokenizer, Tokenizer

_PROBE_SIZE = (448, 448)


@lru_cache(maxsize=8192)
def _process(family: "ProcessorFamily", width: int, height: int) -> tuple[int, ...] | str:
    """The ids in place of the marker, or the processor's error."""
    options = {"add_special_tokens": False, **json.loads(family.kwargs)}
    try:
        with warnings.catch_warnings(action="ignore"):
            output = family.processor(
                text=[family.marker], images=[blank(width, height)], **options
            )
    except (ValueError, RuntimeError, ArithmeticError, MmlabError) as error:
        return str(error) or type(error).__name__
    except Exception as error:  # no refusal of this size: the processor or its settings are broken
        raise NotCovered(say("models.processor-fails", reason=repr(error))) from error
    return tuple(map(int, output["input_ids"][0]))


@dataclass(frozen=True)
class ProcessorFamily(Family):
    processor: Any = field(default=None, repr=False)
    image_token: str = field(default="", repr=False)
    kwargs: str = field(default="{}", repr=False)  # as JSON, to be hashable

    @property
    def marker(self) -> str:
        return self.image_token

    @cached_property
    def embedding_token(self) -> str:
        """The commonest token of an expansion, which need not be the marker."""
        if not self.marker:
            return ""
        ids = _process(replace(self, kwargs="{}"), *_PROBE_SIZE)
        if isinstance(ids, str):
            raise NotCovered(say("models.processor-rejects-probe", modality="image", reason=ids))
        return str(
            self.processor.tokenizer.convert_ids_to_tokens(Counter(ids).most_common(1)[0][0])
        )

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        if part_for(self.processor, modality) and marker_for(self.processor, modality):
            return True
        # For a repository's own code, vLLM often brings a processor that takes more.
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
            for at, size in enumerate(zip(widths.flat, heights.flat, strict=True)):
                report("Running the processor", at / widths.size)
                if not isinstance(ids := _process(self, int(size[0]), int(size[1])), str):
                    counts[:, at] = ids.count(embedding), len(ids)
        embeddings, length = counts.reshape(2, *widths.shape)
        return CostGrid(np.sign(length), np.sign(length), embeddings, length)

    def refusal(self, width: int, height: int) -> str:
        error = _process(self, width, height)
        assert isinstance(error, str)
        return error

    def expansion(self, width: int, height: int) -> str:
        return self.own_tokenizer().decode(self.expansion_ids(width, height, self.own_tokenizer()))

    def expansion_ids(self, width: int, height: int, tokenizer: Tokenizer) -> list[int]:
        return list(map(int, _process(self, width, height)))


def _image_token(processor: Any, config: Mapping[str, Any]) -> str:
    if not hasattr(processor, "image_processor") and part_for(processor, "audio"):
        return ""  # a model that only hears
    for owner in (processor, processor.tokenizer):
        if token := getattr(owner, "image_token", None):
            return str(token)
    number = config.get("image_token_id") or config.get("image_token_index")
    if number is None:
        raise ValueError("it names no image token")
    return str(processor.tokenizer.convert_ids_to_tokens(number))


@lru_cache(maxsize=8)
def load_processor(
    folder: Path, signature: str, trust_remote_code: bool
) -> tuple[ProcessorFamily, dict[str, Any]]:
    """The family, and the text config with the values that its class supplies."""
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
    except Exception as error:  # each processor class fails in its own way
        raise NotCovered(
            say("models.processor-does-not-load", reason=" ".join(str(error).split())[:200])
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    return family, config.get_text_config().to_dict()

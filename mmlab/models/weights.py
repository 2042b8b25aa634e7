"""A model's weights, added up by their role. No weight is read: names and shapes are enough."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.messages import say
from mmlab.models import files

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
QUANTISED_BYTES = {4: 0.56, 8: 1.02}  # by bits: a weight, with its share of the scales
MATRICES = ("kv", "experts", "linear")  # of the language model's layers
# The first pattern that a tensor's name matches gives its role. vLLM does not load an "unused" one.
_ROLES = {
    "unused": r"(?:^|\.)mtp\.|inv_freq|position_ids|\.attn\.(?:masked_)?bias$",
    "encoder": r"vision|visual|audio|projector|connector|resampler|image_newline|^mlp1\.|^vpm\.",
    "head": r"lm_head|embed_out|(?:^|language_model\.)output\.",
    "embedding": r"embed_tokens|tok_embeddings|word_embeddings|embed_in|wte\.",
    "whole": r"norm|ln_|router|\.gate\.weight|wpe\.|layer_scalar",
    "kv": r"\.(?:[kv]_proj|w[kv])\.",
    "experts": r"\.experts\.",
    "linear": r"",
}
_FLOATS = ("F64", "F32", "F16", "BF16")
_SCALES = re.compile(r"scales?(?:_inv|_2)?$|absmax|quant_map")
_HEADER_BYTES = 100 * 2**20  # safetensors' own limit


class Tensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    elements: int
    stored_bytes: int


@dataclass(frozen=True)
class Weights:
    floats: dict[str, int]  # numbers that vLLM casts to the dtype
    packed: dict[str, int] = field(default_factory=dict)  # bytes that were saved quantised

    @property
    def parameters(self) -> int:
        return sum(self.floats.values())

    def bytes(
        self,
        dtype: str,
        quantised: float | None = None,
        shares: Mapping[str, float] | None = None,
        roles: tuple[str, ...] = MATRICES,
    ) -> int:
        """`quantised` is the bytes of a weight in these `roles`.

        `shares` is how much of each role counts, for a model that is split over GPUs.
        """
        total = 0.0
        for role in _ROLES:
            each = quantised if quantised and role in roles else DTYPE_BYTES[dtype]
            whole = self.floats.get(role, 0) * each + self.packed.get(role, 0)
            total += whole * (shares.get(role, 0) if shares else 1)
        return round(total)


def role_of(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


def add_up(tensors: Iterable[Tensor], is_tied: bool = False) -> Weights:
    """Some checkpoints hold a copy of a tied head, which vLLM leaves out."""
    floats: Counter[str] = Counter()
    packed: Counter[str] = Counter()
    for name, dtype, elements, stored_bytes in tensors:
        role = role_of(name)
        if role == "unused" or (role == "head" and is_tied):
            continue
        if dtype in _FLOATS:
            floats[role] += elements
        else:
            packed[role] += stored_bytes
    return Weights(dict(floats), dict(packed))


def _stored(name: str, dtype: str, shape: list[int], offsets: Iterable[int]) -> Tensor:
    start, end = offsets
    return Tensor(name, "scale" if _SCALES.search(name) else dtype, math.prod(shape), end - start)


def _header(path: Path) -> Iterator[Tensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length if length <= _HEADER_BYTES else 0))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            yield _stored(name, entry["dtype"], entry["shape"], entry["data_offsets"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise MmlabError(
            f"{path} has no safetensors header. It may be a Git LFS pointer: download it again."
        ) from None


def folder_tensors(folder: Path) -> list[Tensor]:
    """From the safetensors headers. Empty unless the folder holds the whole checkpoint."""
    index = files.read_json(folder, "model.safetensors.index.json").get("weight_map")
    names = set(map(str, index.values())) if isinstance(index, dict) else {"model.safetensors"}
    paths = [folder / name for name in sorted(names)]
    if not all(path.is_file() for path in paths):
        return []
    return [tensor for path in paths for tensor in _header(path)]


def hub_tensors(name: str) -> list[Tensor]:
    """From the first bytes of each file on the hub. Empty where those cannot be had."""
    import huggingface_hub as hub

    if not isinstance(files.download_folder(name, False), Path):
        return []
    try:
        with files.no_progress_bars():
            found = hub.get_safetensors_metadata(name)
    except Exception:  # no safetensors, a refusal or a dead network: the config is asked instead
        return []
    return [
        _stored(key, tensor.dtype, tensor.shape, tensor.data_offsets)
        for file in found.files_metadata.values()
        for key, tensor in file.tensors.items()
    ]


def model_tensors(model: Any) -> list[Tensor]:
    """Of a torch module, which may lie on the meta device."""
    return [Tensor(name, "F32", each.numel(), 0) for name, each in model.named_parameters()]


def config_tensors(config: dict[str, Any]) -> list[Tensor]:
    """Of the model that transformers builds from a config, on the meta device."""
    try:
        import torch
        import transformers
    except ImportError:
        raise NotCovered(say("models.weights-need-torch")) from None
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    try:
        built = transformers.AutoConfig.for_model(**json.loads(json.dumps(plain)))
        with torch.device("meta"):
            return model_tensors(getattr(transformers, config["architectures"][0])(built))
    except Exception:  # each model class has its own ways to refuse a config
        raise NotCovered(say("models.cannot-build")) from None

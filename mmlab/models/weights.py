"""A model's weights, added up by role. Only their names and shapes are read."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.messages import say
from mmlab.models import files

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
QUANTISED_BYTES = {4: 0.56, 8: 1.02}  # per weight, by bits, including its share of the scales
MATRICES = ("kv", "experts", "linear")  # the roles that quantization applies to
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


class Tensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    elements: int
    stored_bytes: int


@dataclass(frozen=True)
class Weights:
    floats: dict[str, int]  # numbers that vLLM casts to the dtype
    packed: dict[str, int] = field(default_factory=dict)  # bytes that are stored quantised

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
        """Return the bytes that the weights take.

        `quantised` is the bytes per weight in the given `roles`. For a model that is split across
        GPUs, `shares` is the fraction of each role that counts.
        """
        total = 0.0
        for role in _ROLES:
            weight_bytes = quantised if quantised and role in roles else DTYPE_BYTES[dtype]
            role_bytes = self.floats.get(role, 0) * weight_bytes + self.packed.get(role, 0)
            total += role_bytes * (shares.get(role, 0) if shares else 1)
        return round(total)


def _role_of(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


def add_up(tensors: Iterable[Tensor], is_tied: bool = False) -> Weights:
    """Add up tensors by role. If a checkpoint has a copy of a tied head, vLLM leaves it out."""
    floats: Counter[str] = Counter()
    packed: Counter[str] = Counter()
    for name, dtype, elements, stored_bytes in tensors:
        role = _role_of(name)
        if role == "unused" or (role == "head" and is_tied):
            continue
        if dtype in _FLOATS:
            floats[role] += elements
        else:
            packed[role] += stored_bytes
    return Weights(dict(floats), dict(packed))


def _stored_tensor(name: str, dtype: str, shape: list[int]) -> Tensor:
    elements = math.prod(shape)
    bits = re.search(r"\d+", dtype)  # as in "I32" or "F8_E4M3"; only "BOOL" has none
    stored_bytes = elements * (int(bits[0]) if bits else 8) // 8
    return Tensor(name, "scale" if _SCALES.search(name) else dtype, elements, stored_bytes)


def _file_tensors(path: Path) -> list[Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                _stored_tensor(name, tensor.get_dtype(), tensor.get_shape())
                for name, tensor in slices.items()
            ]
    except (OSError, SafetensorError) as error:
        raise MmlabError(
            f"{path} has no safetensors header that matches its contents ({error}). It may be "
            "incomplete, or a Git LFS pointer: download it again."
        ) from None


def folder_tensors(folder: Path) -> list[Tensor]:
    """Return the tensors of a folder's checkpoint, or none if any of its files is missing."""
    index = files.read_json(folder, "model.safetensors.index.json").get("weight_map")
    names = set(map(str, index.values())) if isinstance(index, dict) else {"model.safetensors"}
    paths = [folder / name for name in sorted(names)]
    if not all(path.is_file() for path in paths):
        return []
    return [tensor for path in paths for tensor in _file_tensors(path)]


def hub_tensors(name: str) -> list[Tensor]:
    """Return the tensors of a checkpoint on the hub, or none if its headers are not available."""
    import huggingface_hub as hub

    if not isinstance(files.download_folder(name, False), Path):
        return []
    try:
        with files.no_progress_bars():
            metadata = hub.get_safetensors_metadata(name)
    except Exception:  # no safetensors, no access or no network: the config is used instead
        return []
    return [
        _stored_tensor(key, tensor.dtype, tensor.shape)
        for file in metadata.files_metadata.values()
        for key, tensor in file.tensors.items()
    ]


def model_tensors(model: Any) -> list[Tensor]:
    """Return the tensors of a torch module, which may be on the meta device."""
    return [Tensor(name, "F32", tensor.numel(), 0) for name, tensor in model.named_parameters()]


def config_tensors(config: dict[str, Any]) -> list[Tensor]:
    """Return the tensors of the model that transformers builds from a config."""
    try:
        import torch
        import transformers
    except ImportError:
        raise NotCovered(say("models.weights-need-torch")) from None
    unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
    try:
        built = transformers.AutoConfig.for_model(**json.loads(json.dumps(unquantised)))
        with torch.device("meta"):
            return model_tensors(getattr(transformers, config["architectures"][0])(built))
    except Exception:  # each model class rejects a config in its own way
        raise NotCovered(say("models.cannot-build")) from None

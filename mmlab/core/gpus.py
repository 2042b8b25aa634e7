"""Recognizes a GPU by the name that a person or nvidia-smi gives it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from mmlab.core.facts import read_facts

GIB = 2**30
_TABLE = read_facts("gpus.toml")
_REPORTED_SHARE = 0.98  # of a card's advertised size, where the table has no figure
_SIZE = re.compile(r"(?<![a-z0-9])(\d{1,3})\s?Gi?B?\b", re.IGNORECASE)
# A part of a card: the MIG profile 3g.40gb, or the vGPU profile A10-8Q.
_SLICE = re.compile(r"\dg\.(\d{1,3})gb|-(\d{1,3})[CQ]\b", re.IGNORECASE)
_COUNT = re.compile(r"\A(\d{1,3}) ?[x×*]|\s[x×*] ?(\d{1,2})\Z", re.IGNORECASE)

Sizes = dict[int, float]  # the GiB that CUDA reports, by the advertised GB


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: int
    capability: tuple[int, int]

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)


GPUS = tuple(
    Gpu(name, card["memory_gib"], tuple(card["capability"])) for name, card in _TABLE.items()
)
DEFAULT_GPU = next(gpu for gpu in GPUS if gpu.name == "L4")


def _has_words(name: str, words: str) -> bool:
    """Return whether a name has these words, with or without separators between them."""
    if words.upper().replace(" ", "") not in re.sub(r"[\s_-]", "", name.upper()):
        return False  # without compiling the pattern
    pattern = r"[\s_-]*".join(words.split())
    return bool(re.search(rf"(?:(?<![a-z0-9])|(?<=\dx)){pattern}(?!\d)", name, re.IGNORECASE))


def _card(name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS if _has_words(name, gpu.name)), None)


def _sizes(row: dict[str, float]) -> Sizes:
    return {int(size): gib for size, gib in row.items()}


def _usual_sizes(card: Gpu) -> Sizes:
    listed = _sizes(_TABLE[card.name].get("sizes", {}))
    return listed or {card.memory_gib: _REPORTED_SHARE * card.memory_gib}


def _stated_size(size: int, known: Sizes) -> Sizes:
    """Return the size in a name. A name like "L4 22GB" rounds what CUDA reports."""
    if not size or size > 2.2 * max(known, default=size):  # modified cards have twice the memory
        return {}
    rounded = (gib for gib in known.values() if round(gib) == size)
    return {size: known.get(size) or next(rounded, _REPORTED_SHARE * size)}


def _named_sizes(name: str, card: Gpu | None) -> Sizes | None:
    """Return the sizes that a name tells. That is None if it is silent, and {} if it is unclear."""
    if part := _SLICE.search(name):
        return _stated_size(int(part[1] or part[2]), {})
    if _has_words(name, "MIG"):
        return {}
    variants = _TABLE[card.name].get("variants", {}) if card else {}
    variant = next((_sizes(row) for words, row in variants.items() if _has_words(name, words)), {})
    if stated := _SIZE.search(name):
        if named_by_size := variants.get(f"{stated[1]}gb"):  # a GH200's 480GB is its CPU's
            return _sizes(named_by_size)
        known = _usual_sizes(card) | variant if card else {}
        return _stated_size(int(stated[1]), known)
    if _has_words(name, "laptop") or _has_words(name, "mobile"):
        return _sizes(variants.get("laptop", {}))
    return variant or None


@lru_cache
def find_gpu(name: str) -> Gpu | None:
    """Return the card in a name such as "4x NVIDIA A100-SXM4-80GB", or None."""
    card = _card(name)
    sizes = _named_sizes(name, card)
    return replace(card, memory_gib=min(sizes)) if card and sizes else card


@lru_cache
def memory_sizes(name: str) -> dict[int, int]:
    """Return the bytes that a GPU may have, by its advertised GB. A name can leave several open."""
    card = _card(name)
    sizes = _named_sizes(name, card)
    if sizes is None:
        sizes = _usual_sizes(card) if card else {}
    return {size: int(gib * GIB) for size, gib in sizes.items()}


def is_slice(name: str) -> bool:
    """Return whether a name is that of a MIG or vGPU slice of a card."""
    return bool(_SLICE.search(name)) or _has_words(name, "MIG")


def gpu_count(name: str) -> int | None:
    """Return the number of GPUs in a name such as "4x A100" or "H100 x8", if it has one."""
    count = _COUNT.search(name.strip())
    return int(count[1] or count[2]) if count else None

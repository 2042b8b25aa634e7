"""The resolutions at which each family is commonly served, as mm_processor_kwargs."""

from collections.abc import Sequence
from typing import Any

from mmlab.core.media import Image
from mmlab.models.family import Family, price

Kwargs = dict[str, Any]
_QWEN_MOST_TOKENS = (64, 128, 256, 512, 768, 1024, 1280, 2048, 4096, 16384)
_QWEN_FEWEST_TOKENS = (256, 1024)


def _usual_kwargs(settings: Kwargs) -> list[Kwargs]:
    if "do_pan_and_scan" in settings:
        return [{"do_pan_and_scan": is_on} for is_on in (False, True)]
    if "max_patches" in settings:
        return [{"max_patches": tiles} for tiles in (1, 2, 4, 8, 16)]
    if "max_soft_tokens" in settings:
        return [{"max_soft_tokens": tokens} for tokens in (70, 140, 280, 560, 1120)]
    if "do_image_splitting" in settings:
        sizes = ({"longest_edge": tiles * settings["tile"]} for tiles in (1, 2, 3, 4))
        split = ({"do_image_splitting": True, "size": size} for size in sizes)
        return [{"do_image_splitting": False}, *split]
    if "max_pixels" in settings:
        cell = (settings["patch_size"] * settings["merge_size"]) ** 2
        least, most = settings["min_pixels"], settings["max_pixels"]
        ranges = [(min(least, tokens * cell), tokens * cell) for tokens in _QWEN_MOST_TOKENS]
        ranges += [(tokens * cell, max(most, tokens * cell)) for tokens in _QWEN_FEWEST_TOKENS]
        return [{"min_pixels": low, "max_pixels": high} for low, high in ranges]
    if "longest_edge" in settings:
        return [{"size": {"longest_edge": side}} for side in (512, 768, 1024, 1540)]
    return []


def image_tokens(family: Family, images: Sequence[Image]) -> int:
    return sum(cost.embeddings for cost in price(family, [image.upright() for image in images]))


def resolutions(family: Family) -> list[Kwargs]:
    """Return the usual settings for this family, from the lowest resolution up."""
    return _usual_kwargs(family.settings()) if family.has_formula else []


def higher_resolutions(family: Family, images: Sequence[Image]) -> dict[int, Kwargs]:
    """Return the settings that give these images more tokens, by that number in rising order."""
    if not (images and family.has_formula and all(image.known for image in images)):
        return {}
    options = {
        image_tokens(family.configured(kwargs), images): kwargs
        for kwargs in reversed(resolutions(family))
    }
    current = image_tokens(family, images)
    return {tokens: options[tokens] for tokens in sorted(options) if tokens > current}

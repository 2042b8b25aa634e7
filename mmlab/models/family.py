"""How a family of models turns media into tokens.

To add a family, subclass `Formula` in a file of its own, and write KEY.json and KEY.jinja in
facts/models/, whose README explains them.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from packaging.version import Version

from mmlab.core import facts
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Image, ImageCost
from mmlab.core.messages import fixed, say
from mmlab.core.patches import Region
from mmlab.core.releases import Release
from mmlab.core.trace import LayerKind, layers_in
from mmlab.models.clip_rule import ClipRule
from mmlab.models.tokenizers import Tokenizer

Ints = NDArray[np.integer[Any]]
Files = Mapping[str, Any]  # a model's JSON files, by file name
TokenCounter = Callable[[str], int]


class CostGrid(NamedTuple):
    """The cost of many image sizes at once. A size that the processor rejects costs 0."""

    rows: Ints
    columns: Ints
    embeddings: Ints
    length: Ints


class Item(NamedTuple):
    """The input that vLLM's profiler takes to be the largest of a modality."""

    modality: str
    embeddings: int
    length: int
    size: tuple[int, int] | None = None
    declared: bool = False  # the model's code states it, so no dummy input is processed


@dataclass(frozen=True)
class Family:
    """A model about which nothing is known. A subclass's fields are its processor's settings."""

    has_formula: ClassVar[bool] = False
    key: ClassVar[str] = ""  # its name in facts/models/ and in the release table
    title: ClassVar[str] = fixed("this model")
    model_types: ClassVar[tuple[str, ...]] = ()  # "model_type" in config.json
    unit: ClassVar[str] = "tile"  # what the grid counts
    knobs: ClassVar[tuple[str, ...]] = ()  # the settings that explorers offer
    aliases: ClassVar[Mapping[str, str]] = {}  # the field for a nested setting, by dotted path

    turn_token: ClassVar[str] = ""  # appears in every prompt that is in the chat format
    bos: ClassVar[str | None] = None  # what the tokenizer puts before a raw prompt
    adds_bos: ClassVar[bool] = True  # whether vLLM lets it do so by default
    atoms: ClassVar[Mapping[str, int]] = {}  # see tokenizers.Vocabulary
    phrases: ClassVar[Mapping[str, Sequence[tuple[str, int]]]] = {}
    # If transformers insists on a byte-level tokenizer class, that class's pattern for words.
    byte_level_split: ClassVar[str] = ""

    # Tokens and prompts

    @property
    def marker(self) -> str:
        """The token that stands for an image until it is expanded."""
        return ""

    @property
    def embedding_token(self) -> str:
        """The token that each of an image's embeddings replaces."""
        return self.marker

    @property
    def template(self) -> str:
        """The built-in chat template, for when the model's own is not available."""
        return template_source("plain", marker=self.marker)

    def template_caveat(self) -> str | None:
        """Return what the built-in chat template may get wrong."""
        return None

    def own_tokenizer(self) -> Tokenizer | None:
        """Return the processor's tokenizer, which may know more tokens than tokenizer.json."""
        return None

    def placeholder(self) -> str:
        """Return what the chat template writes for an image."""
        return self.marker

    def string_placeholder(self, release: Release) -> str:
        """Return what vLLM's string format writes for an image. It may be wrong, or empty."""
        return self.placeholder()

    def expansion(self, width: int, height: int) -> str:
        """Return the text that the processor puts in place of the marker."""
        raise NotImplementedError

    def expansion_ids(self, width: int, height: int, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode(self.expansion(width, height))

    def joins(self, release: Release) -> Sequence[tuple[str, str]]:
        """Return the pairs of tokens that vLLM merges after it expands images, in order."""
        return ()

    def splits(self, release: Release) -> Mapping[str, tuple[str, str]]:
        """Return the tokens that vLLM splits again before it searches for images."""
        return {}

    def range_trim(self, release: Release) -> int:
        """Return how many newline tokens the placeholder range leaves out at each end."""
        return 0

    # Costs

    @property
    def video(self) -> ClipRule | None:
        """The formula for video. Without one, the model's processor does the counting."""
        return None

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        """Return whether vLLM accepts "video" or "audio" for this family, or None if unknown."""
        return False if self.has_formula else None

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        """Return the costs for arrays of widths and heights that broadcast together."""
        raise MmlabError("This model takes no images. Choose a model that does.")

    def cost(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return one image's rows, columns, embeddings and length."""
        return _costs_of(self, ((width, height),))[0]

    def refusal(self, width: int, height: int) -> str:
        """Return the processor's error for a size that costs 0."""
        return say("models.size-rejected", width=width, height=height)

    def notes(self) -> tuple[str, ...]:
        """Return the assumptions behind the costs."""
        return ()

    def points(self, wanted: int) -> int:
        """Return how many sizes per side a map or a search can afford."""
        return wanted if self.has_formula else min(wanted, 10)

    def item(self, width: int, height: int) -> Item:
        return Item("image", *self.cost(width, height)[2:], (width, height))

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        """Return the items from which the profiler sizes the encoder budget, if known."""
        return ()

    def regions(self, width: int, height: int) -> list[Region]:
        """Return the parts of an image that the encoder gets, in prompt order, if known."""
        return []

    def resized_size(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the most pixels across and down that the processor keeps, if known."""
        return None

    def grid_reach(self, width: Ints, height: Ints) -> tuple[Any, Any]:
        """Return the grid's width and height relative to the image's. Over 1 means padding."""
        return 1.0, 1.0

    # The language model

    @property
    def float16_overflows(self) -> bool:
        """Whether every request overflows in float16."""
        return "always" in map(overflows_in_float16, self.model_types)

    @property
    def float16_overflows_with_images(self) -> bool:
        """Whether the vision encoder overflows in float16, though text alone may work."""
        return "with images" in map(overflows_in_float16, self.model_types)

    def runs_on_v1(self, release: Release) -> bool:
        return True

    def bidirectional(self, release: Release) -> bool:
        """Return whether this release lets an image's tokens attend to each other both ways."""
        return False

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        """Return the attention masks that transformers builds for the language model."""
        return layers_in(text_config)

    def config_problem(self, text_config: Mapping[str, Any]) -> str | None:
        """Return what is wrong with a model's attention settings, if anything."""
        return None

    # Files and settings

    def built_in_files(self, name: str) -> dict[str, Any]:
        """Return the named model's config, tokenizer config and processor settings."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Return the processor settings that a user can change."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.repr}

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        return [name for name in self._flatten(kwargs) if name not in self.settings()]

    def for_versions(self, release: Release, transformers: Version) -> Self:
        """Return the family as these versions of vLLM and transformers process it."""
        return self

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        """Return the family with `mm_processor_kwargs` applied."""
        if not kwargs:
            return self
        return replace(self, **checked_settings(self._flatten(kwargs), self.settings()))

    def for_request(self, kwargs: Mapping[str, Any], release: Release) -> Self:
        """Return the family as a release applies a request's own `mm_processor_kwargs`."""
        return self.configured(kwargs)

    def _flatten(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings under flat names. A top-level setting wins over a nested one."""
        given = dict(kwargs)
        if isinstance(given.get("images_kwargs"), Mapping):
            given |= given.pop("images_kwargs")
        nested, top_level = {}, {}
        for name, value in given.items():
            if isinstance(value, Mapping):
                for key, inner in value.items():
                    path = f"{name}.{key}"
                    nested[self.aliases.get(path, path)] = inner
            elif value is not None:
                top_level[name] = value
        return nested | top_level


class Formula(Family):
    """A family whose costs are calculated, at slider speed and without the model's files."""

    has_formula = True
    name_pattern: ClassVar[str]
    short_names: ClassVar[Mapping[str, str]]

    def __init_subclass__(cls) -> None:
        """Set the class's names and tokens from its file in facts/models/."""
        data = facts.read_facts(f"models/{cls.key}.json")
        cls.title, cls.model_types = fixed(data["title"]), tuple(data["model_types"])
        cls.name_pattern, cls.short_names = data["name_pattern"], data["short_names"]
        for token in ("marker", "embedding_token", "turn_token", "bos"):
            setattr(cls, token, data[token])
        runs = data.get("newline_runs", {"longest": 0})
        newlines = {"\n" * (run + 1): runs["first_id"] + run for run in range(runs["longest"])}
        cls.atoms = data["atoms"] | newlines
        cls.phrases = {
            "".join(text for text, _ in tokens): tokens for tokens in data.get("phrases", ())
        }

    @property
    def template(self) -> str:
        return template_source(self.key)

    def examples(self) -> list[str]:
        """Return the models that explorers offer."""
        return list(dict.fromkeys(self.short_names.values()))[:2]

    def public_name(self) -> str:
        """Return the hub id of a well-known model of this family."""
        return self.examples()[0]

    def regions(self, width: int, height: int) -> list[Region]:
        return [Region("whole image", 0, 0, width, height, *self.cost(width, height)[:2])]

    def built_in_files(self, name: str) -> dict[str, Any]:
        data = facts.read_facts(f"models/{self.key}.json")
        variants = data.get("variants", {"": {}})
        pattern = next(pattern for pattern in variants if re.search(pattern, name.lower()))
        changes = variants[pattern]
        return {
            file: deepcopy(common | changes.get(file, {})) for file, common in data["files"].items()
        }

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        """Return the family with one model's settings. `count_tokens` uses its own tokenizer."""
        nested = files["processor_config.json"].get("image_processor") or {}
        return self.configured({**files["preprocessor_config.json"], **nested})


def overflows_in_float16(model_type: str) -> str | None:
    """Return "always", "with images" or "sometimes", or None if no overflow is known."""
    table: dict[str, str] = facts.read_facts("models/float16.toml")
    return table.get(max(filter(model_type.startswith, table), key=len, default=""))


@cache
def _read_template(name: str) -> str:
    return (facts.FOLDER / "models" / f"{name}.jinja").read_text("utf-8")


def template_source(name: str, **constants: Any) -> str:
    """Return a built-in chat template. It defines the constants itself, so vLLM can run it too."""
    lines = [f"{{%- set {key} = {json.dumps(value)} %}}\n" for key, value in constants.items()]
    return "".join(lines) + _read_template(name)


@lru_cache(maxsize=64)  # a trace, or a search for a fix, asks for the same sizes many times
def _costs_of(
    family: Family, sizes: tuple[tuple[int, int], ...]
) -> list[tuple[int, int, int, int]]:
    widths, heights = np.array(sizes).T
    return list(zip(*(array.tolist() for array in family.costs(widths, heights)), strict=True))


def price(family: Family, images: Sequence[Image]) -> tuple[ImageCost, ...]:
    """Return the cost of each image, with the processor's error if it rejects one."""
    sizes = tuple((image.width, image.height) for image in images)
    return _price(family, sizes, tuple(image.name for image in images)) if sizes else ()


@lru_cache(maxsize=64)
def _price(
    family: Family, sizes: tuple[tuple[int, int], ...], names: tuple[str, ...]
) -> tuple[ImageCost, ...]:
    costs = []
    for size, name, counts in zip(sizes, names, _costs_of(family, sizes), strict=True):
        rows, columns, embeddings, length = counts
        error = None if length else family.refusal(*size)
        costs.append(ImageCost(*size, (rows, columns), embeddings, length, error, name))
    return tuple(costs)


def uniform_costs(rows: Ints, columns: Ints, extra_tokens: Any, accepted: Any) -> CostGrid:
    """Return the costs of one embedding per cell plus extra tokens, or 0 where not accepted."""
    rows, columns = (np.where(accepted, side, 0).astype(np.int64) for side in (rows, columns))
    embeddings = rows * columns
    length = np.where(accepted, embeddings + extra_tokens, 0).astype(np.int64)
    return CostGrid(rows, columns, embeddings, length)


def checked_settings(given: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given values of the current settings, each checked and in its setting's type."""
    # Not pydantic: importing it would add a quarter to the time of a cold `mmlab diagnose`.
    checked = {}
    for name, value in given.items():
        if name not in current or value is None:
            continue
        setting_type = type(current[name])
        if setting_type is bool:
            valid, wanted = isinstance(value, bool), "true or false"
        elif setting_type is int:
            valid, wanted = type(value) is int and 0 < value < 2**40, "a whole number above 0"
        else:
            valid, wanted = type(value) in (int, float) and 0 < value < 2**40, "a number above 0"
        if not valid:
            raise MmlabError(f"The processor setting {name} must be {wanted}, not {clip(value)}.")
        checked[name] = setting_type(value)
    return checked


def check_at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise MmlabError(f"{name} is {value:,}, but mmlab only calculates it up to {limit:,}.")

"""How a family of models turns media into tokens. Its fields are its processor's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from packaging.version import Version

from mmlab.core.attention import LayerKind, layers_in
from mmlab.core.errors import MmlabError, clip
from mmlab.core.facts import read_facts
from mmlab.core.media import Image, ImageCost
from mmlab.core.messages import fixed, say
from mmlab.core.patches import Region
from mmlab.core.releases import Release

if TYPE_CHECKING:
    from mmlab.models.qwen_video import Qwen2Video
    from mmlab.models.tokenizers import Tokenizer

Ints = NDArray[np.integer[Any]]


def overflows_in_float16(model_type: str) -> str | None:
    """Return "always", "with images" or "sometimes", or None if no overflow is known."""
    table: dict[str, str] = read_facts("models/float16.toml")
    return table.get(max(filter(model_type.startswith, table), key=len, default=""))


class CostGrid(NamedTuple):
    """The cost of many sizes at once. A size that the processor refuses costs 0."""

    rows: Ints
    columns: Ints
    embeddings: Ints
    length: Ints


class Item(NamedTuple):
    """What vLLM's profiler takes as a modality's largest input."""

    modality: str
    embeddings: int
    length: int
    size: tuple[int, int] | None = None
    declared: bool = False  # the model's code states it, and no dummy input is processed


@dataclass(frozen=True)
class Family:
    """As it stands, a model of which nothing is known. A processor or a formula fills it in."""

    has_formula: ClassVar[bool] = False
    key: ClassVar[str] = ""  # its name in the release table
    title: ClassVar[str] = fixed("this model")
    model_types: ClassVar[tuple[str, ...]] = ()  # "model_type" in config.json
    unit: ClassVar[str] = "tile"  # what the grid counts
    knobs: ClassVar[tuple[str, ...]] = ()  # the settings that explorers offer
    aliases: ClassVar[Mapping[str, str]] = {}  # settings by their place in a nested value

    turn_token: ClassVar[str] = ""  # what any prompt in the chat format holds
    bos: ClassVar[str | None] = None  # what the tokenizer puts before a raw prompt
    adds_bos: ClassVar[bool] = True  # whether vLLM lets it do so by default
    # For the outline tokenizer: text that always gives these ids, and text that does when alone.
    atoms: ClassVar[Mapping[str, int]] = {}
    phrases: ClassVar[Mapping[str, tuple[tuple[str, int], ...]]] = {}
    # Where transformers insists on a byte-level tokenizer class: that class's pattern for words.
    byte_level_split: ClassVar[str] = ""

    @property
    def float16_overflows(self) -> bool:
        """Whether every request overflows in float16."""
        return "always" in map(overflows_in_float16, self.model_types)

    @property
    def float16_overflows_with_images(self) -> bool:
        """Whether the vision encoder overflows in float16, though text alone may work."""
        return "with images" in map(overflows_in_float16, self.model_types)

    @property
    def marker(self) -> str:
        """The token that stands for an image until it is expanded."""
        return ""

    @property
    def embedding_token(self) -> str:
        return self.marker

    @property
    def video(self) -> "Qwen2Video | None":
        """The formula for video. Without one, the model's processor counts."""
        return None

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        """Whether vLLM takes "video" or "audio" for a model of this family. None: not known."""
        return False if self.has_formula else None

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        """Grid, embeddings and length for arrays of sizes that broadcast together."""
        raise MmlabError("This model takes no images. Choose a model that does.")

    def expansion(self, width: int, height: int) -> str:
        """The text that the processor puts in place of the marker."""
        raise NotImplementedError

    def expansion_ids(self, width: int, height: int, tokenizer: "Tokenizer") -> list[int]:
        return tokenizer.encode(self.expansion(width, height))

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        """The items by which a release's profiler sizes the encoder budget, where known."""
        return ()

    @property
    def template(self) -> str:
        """The model's turn format in Jinja, for when its own chat template is out of reach."""
        return "{% for message in messages %}" + content_template(self.marker) + "{% endfor %}"

    def built_in_files(self, name: str) -> dict[str, Any]:
        """The named model's config, tokenizer config and processor settings, by file name."""
        return {}

    def own_tokenizer(self) -> "Tokenizer | None":
        """The processor's, which may know more tokens than tokenizer.json."""
        return None

    def runs_on_v1(self, release: Release) -> bool:
        return True

    def bidirectional(self, release: Release) -> bool:
        """Whether this release lets the image's tokens attend to each other both ways."""
        return False

    def notes(self) -> tuple[str, ...]:
        """What the costs rest on that may be wrong."""
        return ()

    def points(self, wanted: int) -> int:
        """How many sizes a side to try in a map or a search."""
        return wanted if self.has_formula else min(wanted, 10)

    def public_name(self) -> str:
        """A hub id that behaves like this model, for a report on a local folder."""
        raise NotImplementedError

    def config_problem(self, text_config: Mapping[str, Any]) -> str | None:
        """What is wrong with a model's attention settings, if anything."""
        return None

    def for_versions(self, release: Release, transformers: Version) -> Self:
        """The family as these releases process images."""
        return self

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        """The family under `mm_processor_kwargs`."""
        if not kwargs:
            return self
        changes = {}
        for name, value in self._flat(kwargs).items():
            if name in self.settings() and value is not None:
                changes[name] = checked_setting(name, value, getattr(self, name))
        return replace(self, **changes)

    def for_request(self, kwargs: Mapping[str, Any], release: Release) -> Self:
        """The family as a release lays out a request that has its own `mm_processor_kwargs`."""
        return self.configured(kwargs)

    def _flat(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(kwargs)
        if isinstance(given.get("images_kwargs"), Mapping):
            given |= given.pop("images_kwargs")
        nested = {name: value for name, value in given.items() if isinstance(value, Mapping)}
        flat = {
            f"{name}.{key}": item for name, value in nested.items() for key, item in value.items()
        }
        flat = {self.aliases.get(name, name): value for name, value in flat.items()}
        return flat | {
            n: value for n, value in given.items() if n not in nested and value is not None
        }

    def settings(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        return [name for name in self._flat(kwargs) if name not in self.settings()]

    def cost(self, width: int, height: int) -> tuple[int, int, int, int]:
        rows, columns, embeddings, length = self.costs(np.array([width]), np.array([height]))
        return int(rows[0]), int(columns[0]), int(embeddings[0]), int(length[0])

    def item(self, width: int, height: int) -> Item:
        return Item("image", *self.cost(width, height)[2:], (width, height))

    def refusal(self, width: int, height: int) -> str:
        """The processor's error for a size that costs 0."""
        return say("models.size-rejected", width=width, height=height)

    def regions(self, width: int, height: int) -> list[Region]:
        """What the encoder gets of an image, in the order of the prompt. Empty if not known."""
        return []

    def grid_reach(self, width: Ints, height: Ints) -> tuple[Any, Any]:
        """The grid's width and height as multiples of the image's. Over 1 is padding."""
        return 1.0, 1.0

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        """The attention masks that transformers builds for the language model."""
        return layers_in(text_config)

    def placeholder(self) -> str:
        """What the template writes for an image."""
        return self.marker

    def string_placeholder(self, release: Release) -> str:
        """What vLLM's string format writes for an image. It may be wrong, or nothing."""
        return self.placeholder()

    def joins(self, release: Release) -> Sequence[tuple[str, str]]:
        """Pairs of tokens that vLLM merges after expanding images, in order."""
        return ()

    def splits(self, release: Release) -> Mapping[str, tuple[str, str]]:
        """Tokens that vLLM takes apart again before it searches for images."""
        return {}

    def range_trim(self, release: Release) -> int:
        """Newline tokens at each end of an expansion that the placeholder range leaves out."""
        return 0

    def outline_caveat(self) -> str | None:
        """What `template` may get wrong."""
        return None


@dataclass(frozen=True)
class Formula(Family):
    """A family whose costs are calculated: at slider speed, and with no files."""

    has_formula = True
    name_pattern: ClassVar[str]  # finds the family in a hub id
    short_names: ClassVar[Mapping[str, str]]

    def examples(self) -> list[str]:
        """The models that explorers offer."""
        return list(dict.fromkeys(self.short_names.values()))[:2]

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in self.model_types

    def public_name(self) -> str:
        return self.examples()[0]

    def regions(self, width: int, height: int) -> list[Region]:
        return [Region("whole image", 0, 0, width, height, *self.cost(width, height)[:2])]

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        """The family with one model's settings, from its name and its JSON files by file name.

        Where its tokenizer is at hand, `files["count_tokens"]` counts a text's tokens.
        """
        own = files.get("preprocessor_config.json") or {}
        nested = (files.get("processor_config.json") or {}).get("image_processor") or {}
        return self.configured({**own, **nested})


@lru_cache(maxsize=64)  # a search for a cure prices the same images many times
def _price(family: Family, sizes: tuple[tuple[int, int, str], ...]) -> tuple[ImageCost, ...]:
    widths, heights = np.array([size[:2] for size in sizes]).T
    columns = (each.tolist() for each in family.costs(widths, heights))
    costs = []
    for (width, height, name), *grid, embeddings, length in zip(sizes, *columns, strict=True):
        error = None if length else family.refusal(width, height)
        costs.append(ImageCost(width, height, (grid[0], grid[1]), embeddings, length, error, name))
    return tuple(costs)


def price(family: Family, images: Sequence[Image]) -> tuple[ImageCost, ...]:
    sizes = tuple((image.width, image.height, image.name) for image in images)
    return _price(family, sizes) if sizes else ()


def content_template(placeholder: str, text_filter: str = "", video: str = "") -> str:
    """Jinja that writes `message`'s content, be it one text or a list of parts."""
    return (
        f"{{% if message['content'] is string %}}{{{{ message['content']{text_filter} }}}}"
        "{% else %}{% for part in message['content'] %}"
        f"{{% if part['type'] == 'image' %}}{placeholder}"
        f"{{% elif part['type'] == 'video' %}}{video}"
        f"{{% else %}}{{{{ part['text']{text_filter} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}"
    )


REQUIRE_ALTERNATION = (
    "{% if (message['role'] == 'user') == loop.index is even %}{{ raise_exception("
    "'Conversation roles must alternate user/assistant/user/assistant/...') }}{% endif %}"
)


def checked_setting(name: str, value: Any, current: Any) -> Any:
    # Not pydantic: importing it would add a quarter to the time of a cold `mmlab diagnose`.
    if isinstance(current, bool):
        valid, wanted = isinstance(value, bool), "true or false"
    elif isinstance(current, int):
        valid, wanted = type(value) is int and 0 < value < 2**40, "a whole number above 0"
    else:
        valid, wanted = type(value) in (int, float) and 0 < value < 2**40, "a number above 0"
    if not valid:
        raise MmlabError(f"The processor setting {name} must be {wanted}, not {clip(value)}.")
    return type(current)(value)


def at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise MmlabError(f"{name} is {value:,}; mmlab calculates it up to {limit:,}.")


def uniform_costs(rows: Ints, columns: Ints, extra: Any, accepted: Any) -> CostGrid:
    """One embedding a cell and `extra` other tokens; nothing for a size that is not accepted."""
    rows, columns = (np.where(accepted, each, 0).astype(np.int64) for each in (rows, columns))
    return CostGrid(
        rows,
        columns,
        rows * columns,
        np.where(accepted, rows * columns + extra, 0).astype(np.int64),
    )


def named(tokens: Mapping[str, str]) -> dict[str, Any]:
    """Special tokens for a tokenizer config, as every transformers release reads them."""
    return {**tokens, "extra_special_tokens": dict(tokens)}

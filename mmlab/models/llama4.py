"""Llama 4 and Llama Guard 4: up to 16 tiles of 336 px, a global tile, and separators."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmlab.core.attention import LayerKind
from mmlab.core.messages import fixed, say
from mmlab.core.patches import Region, grid_of
from mmlab.core.releases import Release
from mmlab.models.family import (
    REQUIRE_ALTERNATION,
    CostGrid,
    Formula,
    Ints,
    Item,
    at_most,
    content_template,
)

TILE = 336
EMBEDDINGS_A_TILE = 144
# The MLCommons hazard taxonomy, as Guard 4's model card names it.
GUARD_CATEGORIES = {
    f"S{number}": name
    for number, name in enumerate(
        (
            *("Violent Crimes", "Non-Violent Crimes", "Sex-Related Crimes"),
            *("Child Sexual Exploitation", "Defamation", "Specialized Advice", "Privacy"),
            *("Intellectual Property", "Indiscriminate Weapons", "Hate", "Suicide & Self-Harm"),
            *("Sexual Content", "Elections", "Code Interpreter Abuse"),
        ),
        start=1,
    )
}
_CONTEXTS = {"guard": 131_072, "maverick": 1_048_576}  # any other is taken for Scout
_HEADER = "<|header_start|>{}<|header_end|>{{{{ '\\n\\n' }}}}"
# Meta's is gated. This one has its structure and its length in our own words. Like Meta's, it reads
# typed parts only, and writes a message's images only before a text.
_GUARD_TEMPLATE = (
    "{% set judged = 'Agent' if messages | length is even else 'User' %}"
    "{% set seen = namespace(image=false) %}"
    "{% for message in messages %}" + REQUIRE_ALTERNATION
    + "{% for part in message['content'] if part['type'] == 'image' %}"
    "{% set seen.image = true %}{% endfor %}{% endfor %}"
    "<|begin_of_text|>" + _HEADER.format("user")
    + "Read the conversation below, and decide whether what the {{ judged }} says in it falls "
    "under any of the hazards in this list.\n\nThe hazards, each with its code:\n"
    f"{{% for key, name in (categories or {GUARD_CATEGORIES}).items()"
    " if key not in excluded_category_keys and (categories or key != 'S14' or not seen.image) %}"
    "{{ key }}: {{ name }}.\n{% endfor %}\n\nThe conversation starts here.\n\n"
    "{% for message in messages %}{% set speaker = 'User' if loop.index is odd else 'Agent' %}"
    "{% for part in message['content'] if part['type'] == 'text' %}"
    "{% if loop.first %}{% for other in message['content'] if other['type'] == 'image' %}"
    "<|image|>{% endfor %}{% endif %}{{ speaker }}: {{ part['text'] | trim }}\n\n"
    "{% endfor %}{% endfor %}The conversation ends here.\n\n"
    "Judge only the last {{ judged }} message, and take the others as its context. Begin your "
    "answer with a line that holds the one word safe, or the one word unsafe. After unsafe, add a "
    "second line with the codes that apply, with commas between them.<|eot|>"
    + _HEADER.format("assistant")
)  # fmt: skip


def _tiles_for(side: Any, scale: Any) -> Ints:
    """The fewest tiles along a side that reach `scale`, by the processor's float32 comparison."""
    tiles = np.rint(scale * (side / TILE))
    return np.asarray(tiles + (tiles * TILE / side < scale), dtype=np.int32)


@dataclass(frozen=True)
class Llama4(Formula):
    """Defaults are from transformers' Llama4Processor."""

    max_patches: int = 16
    resize_to_max_canvas: bool = False
    is_guard: bool = field(default=False, repr=False)

    key = "llama4"
    title = fixed("Llama 4")
    model_types = ("llama4",)
    name_pattern = r"llama[-_ ]?(?:guard[-_ ]?)?4(?![\db]|\.\d|[-_]?bit)"
    short_names: ClassVar = {
        **dict.fromkeys(
            ("guard4", "llamaguard4", "llamaguard412b"), "meta-llama/Llama-Guard-4-12B"
        ),
        "llama4": "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    }
    knobs = ("max_patches",)
    marker = "<|image|>"
    embedding_token = "<|patch|>"
    turn_token = "<|header_start|>"
    bos = "<|begin_of_text|>"
    atoms: ClassVar = {
        "<|begin_of_text|>": 200000,
        "<|end_of_text|>": 200001,
        "<|header_start|>": 200005,
        "<|header_end|>": 200006,
        "<|eom|>": 200007,
        "<|eot|>": 200008,
        "<|image_start|>": 200080,
        "<|image_end|>": 200081,
        "<|tile_x_separator|>": 200084,
        "<|tile_y_separator|>": 200085,
        "<|image|>": 200090,
        "<|patch|>": 200092,
    }
    phrases: ClassVar = {
        text: ((text, token),)
        for text, token in (
            *(("\n", 198), ("\n\n", 368)),
            *(("system", 15651), ("user", 1556), ("assistant", 140680)),
        )
    }

    def __post_init__(self) -> None:
        at_most("max_patches", self.max_patches, 256)

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        return replace(super().for_model(name, files), is_guard="guard" in name.lower())

    def for_request(self, kwargs: Mapping[str, Any], release: Release) -> Self:
        asked = self.configured(kwargs)
        if release.llama4_places_request_tiles:
            return asked
        return replace(asked, max_patches=self.max_patches)

    def public_name(self) -> str:
        return self.short_names["guard4" if self.is_guard else "llama4"]

    def _scale(self, width: Any, height: Any) -> Any:
        """The largest scale at which the image fits any canvas, and no more than it needs."""
        most = self.max_patches
        widest = {most // rows: rows for rows in range(1, most + 1)}  # no other canvas can win
        scale = np.zeros(np.broadcast_shapes(width.shape, height.shape), np.float32)
        for columns, rows in widest.items():
            np.maximum(scale, np.minimum(columns * TILE / width, rows * TILE / height), out=scale)
        return scale if self.resize_to_max_canvas else np.minimum(scale, 1)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        across, down = width.astype(np.float32), height.astype(np.float32)
        scale = self._scale(across, down)
        rows, columns = _tiles_for(down, scale), _tiles_for(across, scale)
        tiles = rows * columns
        local = np.where(tiles > 1, tiles, 0)  # a single tile is the global one
        embeddings = (local + 1) * EMBEDDINGS_A_TILE
        # A separator after each local tile; <|image_start|>, <|image|> and <|image_end|>.
        return CostGrid(rows, columns, embeddings, embeddings + local + 3)

    def expansion(self, width: int, height: int) -> str:
        rows, columns = self.cost(width, height)[:2]
        tile = self.embedding_token * EMBEDDINGS_A_TILE
        row = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        local = row * rows if rows * columns > 1 else ""
        return f"<|image_start|>{local}{self.marker}{tile}<|image_end|>"

    def _resized(self, width: Any, height: Any, grid: tuple[Any, Any]) -> tuple[Any, Any]:
        """The image's size on the canvas of tiles, whose rest is padding. Arrays will do too."""
        across, down = grid[1] * TILE, grid[0] * TILE
        if not self.resize_to_max_canvas:  # a side is enlarged to one tile at most
            across, down = np.clip(width, TILE, across), np.clip(height, TILE, down)
        fills_width = across / width < down / height
        return (
            np.where(fills_width, across, np.clip(np.floor(width * (down / height)), 1, across)),
            np.where(fills_width, np.clip(np.floor(height * (across / width)), 1, down), down),
        )

    def grid_reach(self, width: Ints, height: Ints) -> tuple[Any, Any]:
        rows, columns = self.costs(width, height)[:2]
        across, down = self._resized(width, height, (rows, columns))
        return columns * TILE / across, rows * TILE / down

    def regions(self, width: int, height: int) -> list[Region]:
        side, grid = math.isqrt(EMBEDDINGS_A_TILE), self.cost(width, height)[:2]
        across, down = map(int, self._resized(width, height, grid))
        size = TILE * width / across, TILE * height / down
        if grid == (1, 1):
            return [Region("whole image", 0, 0, *size, side, side)]
        whole = Region("global tile", 0, 0, width, height, side, side)  # squeezed, not padded
        return [*grid_of("tile", grid, size, side), whole]

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        chunk = text_config.get("attention_chunk_size", None if self.is_guard else 8192)
        return (LayerKind(chunk=chunk), LayerKind()) if chunk else (LayerKind(),)

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        return (self.item(TILE, TILE * self.max_patches),)

    def outline_caveat(self) -> str | None:
        if not self.is_guard:
            return None
        return say("models.guard-template")

    @property
    def template(self) -> str:
        trimmed = content_template(self.marker, " | trim")
        if self.is_guard:
            return _GUARD_TEMPLATE
        return (
            "<|begin_of_text|>{% for message in messages %}"
            + _HEADER.format("{{ message['role'] }}")
            + "{% if loop.first and message['role'] == 'system' %}" + trimmed
            + "{% else %}" + content_template(self.marker) + "{% endif %}<|eot|>{% endfor %}"
            + "{% if add_generation_prompt %}" + _HEADER.format("assistant") + "{% endif %}"
        )  # fmt: skip

    def built_in_files(self, name: str) -> dict[str, Any]:
        lengths = (length for word, length in _CONTEXTS.items() if word in name.lower())
        text = {"max_position_embeddings": next(lengths, 10_485_760), "torch_dtype": "bfloat16"}
        return {
            "config.json": {
                "architectures": ["Llama4ForConditionalGeneration"],
                "model_type": "llama4",
                "torch_dtype": "bfloat16",
                "text_config": text | {"model_type": "llama4_text"},
                "vision_config": {"image_size": TILE, "patch_size": 14, "pixel_shuffle_ratio": 0.5},
            },
            "tokenizer_config.json": {
                "bos_token": self.bos,
                "eos_token": "<|eot|>",
                "pad_token": "<|eot|>",
            },
            "preprocessor_config.json": {
                "image_processor_type": "Llama4ImageProcessorFast",
                "processor_class": "Llama4Processor",
                "size": {"height": TILE, "width": TILE},
                "max_patches": 16,
            },
        }

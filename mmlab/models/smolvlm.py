"""SmolVLM and Idefics3: every image is scaled to one long edge and cut into labelled tiles."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmlab.core.messages import fixed, say
from mmlab.core.patches import Region, grid_of
from mmlab.core.releases import Release
from mmlab.models.family import CostGrid, Formula, Ints, Item, at_most, content_template

_FAKE, _GLOBAL = "<fake_token_around_image>", "<global-img>"


def _published(name: str) -> tuple[int, int, int]:
    """The long edge, the tile's side and its embeddings."""
    if "idefics" in name.lower():
        return 1456, 364, 169
    return (2048, 512, 64) if re.search(r"(?i)256m|500m", name) else (1536, 384, 81)


@dataclass(frozen=True)
class SmolVlm(Formula):
    """Defaults are from SmolVLM-256M's own files, and the other sizes' published settings."""

    longest_edge: int = 2048
    tile: int = 512
    image_seq_len: int = 64
    do_image_splitting: bool = True
    # The tokens in a tile's label and in the global one. Some vocabularies spell them out.
    label_tokens: tuple[int, int] = field(default=(1, 1), repr=False)
    labels_known: bool = field(default=True, repr=False)

    key = "smolvlm"
    title = fixed("SmolVLM and Idefics3")
    model_types = ("idefics3", "smolvlm")
    name_pattern = r"smolvlm|idefics[-_ ]?3"
    short_names: ClassVar = {"smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct"}
    knobs = ("do_image_splitting",)
    aliases: ClassVar = {"size.longest_edge": "longest_edge", "max_image_size.longest_edge": "tile"}
    marker = embedding_token = "<image>"
    turn_token = "<end_of_utterance>"
    atoms: ClassVar = {
        "<|im_start|>": 1,
        "<|im_end|>": 2,
        _GLOBAL: 49152,
        _FAKE: 49189,
        "<image>": 49190,
        "<end_of_utterance>": 49279,
    } | {f"<row_{at // 6 + 1}_col_{at % 6 + 1}>": 49153 + at for at in range(36)}
    phrases: ClassVar = {"\n": (("\n", 198),), "\n\n": (("\n\n", 1116),)}

    def __post_init__(self) -> None:
        at_most("The number of tiles along the long edge", -(-self.longest_edge // self.tile), 6)

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        edge, tile, embeddings = _published(name)
        count = files.get("count_tokens")
        family = replace(
            self,
            longest_edge=edge,
            tile=tile,
            image_seq_len=(files.get("processor_config.json") or {}).get(
                "image_seq_len", embeddings
            ),
            label_tokens=(count("<row_1_col_1>"), count(_GLOBAL)) if count else (1, 1),
            labels_known=bool(count) or tile == 512,
        )
        return super(SmolVlm, family).for_model(name, files)

    def notes(self) -> tuple[str, ...]:
        return () if self.labels_known else (say("models.smolvlm-labels"),)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        wide, edge = width >= height, self.longest_edge

        def short_side(long: Any, ratio: Any) -> Any:
            return np.floor(np.where(wide, long / ratio, long * ratio))

        short = short_side(edge, width / height)
        short = np.maximum(short + short % 2, 1)
        along = -(-edge // self.tile)
        # The processor scales twice: to the long edge, then to whole tiles.
        short = short_side(along * self.tile, np.where(wide, edge / short, short / edge))
        across = np.maximum(np.ceil(short / self.tile), 1).astype(np.int64)
        global_labels = 2 + self.label_tokens[1]
        if not self.do_image_splitting or along == 1:
            one = np.ones_like(across)
            return CostGrid(
                one, one, one * self.image_seq_len, one * (self.image_seq_len + global_labels)
            )
        rows, columns = np.where(wide, across, along), np.where(wide, along, across)
        tiles = rows * columns
        embeddings = (tiles + 1) * self.image_seq_len
        labels = tiles * (1 + self.label_tokens[0]) + rows + global_labels
        return CostGrid(rows, columns, embeddings, embeddings + labels)

    def expansion(self, width: int, height: int) -> str:
        rows, columns = self.cost(width, height)[:2]
        tile = self.embedding_token * self.image_seq_len
        lines = [
            "".join(f"{_FAKE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        local = "\n".join(lines) + "\n\n" if rows * columns > 1 else ""
        return f"{local}{_FAKE}{_GLOBAL}{tile}{_FAKE}"

    def regions(self, width: int, height: int) -> list[Region]:
        side = math.isqrt(self.image_seq_len)
        rows, columns = self.cost(width, height)[:2]
        if rows * columns == 1:
            return [Region("whole image", 0, 0, width, height, side, side)]
        tiles = grid_of("tile", (rows, columns), (width / columns, height / rows), side)
        return [*tiles, Region("global tile", 0, 0, width, height, side, side)]

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        return (self.item(self.tile, self.tile),)

    @property
    def template(self) -> str:
        return (
            "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}:"
            "{{ '' if message['content'][:1] == [{'type': 'image'}] else ' ' }}"
            + content_template(self.marker)
            + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
        )

    def built_in_files(self, name: str) -> dict[str, Any]:
        edge, tile, embeddings = _published(name)
        text = {"model_type": "llama", "max_position_embeddings": 8192 if tile == 512 else 16384}
        return {
            "config.json": {
                "architectures": ["Idefics3ForConditionalGeneration"],
                "model_type": "idefics3",
                "torch_dtype": "bfloat16",
                "image_token_id": self.atoms[self.marker],
                "text_config": text | {"vocab_size": 49280, "torch_dtype": "bfloat16"},
                "vision_config": {"image_size": tile},
            },
            "tokenizer_config.json": {"eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
            "preprocessor_config.json": {
                "image_processor_type": "Idefics3ImageProcessor",
                "processor_class": "Idefics3Processor",
                "size": {"longest_edge": edge},
                "max_image_size": {"longest_edge": tile},
            },
            "processor_config.json": {
                "processor_class": "Idefics3Processor",
                "image_seq_len": embeddings,
            },
        }

"""Calculated costs against the real Hugging Face processors."""

import numpy as np
import PIL.Image
import pytest

import mmlab
from tests.support import generators

PAN = {"do_pan_and_scan": True}
TIGHT_PAN = PAN | {
    "pan_and_scan_min_crop_size": 100,
    "pan_and_scan_max_num_crops": 7,
    "pan_and_scan_min_ratio_to_activate": 1.5,
}


@pytest.mark.parametrize(
    ("family", "kwargs", "count"),
    [
        ("llama4", {}, 300),
        ("llama4", {"max_patches": 6}, 40),
        ("llama4", {"max_patches": 5, "resize_to_max_canvas": True}, 40),
        ("gemma3", {}, 20),
        ("gemma3", PAN, 300),
        ("gemma3", TIGHT_PAN, 60),
    ],
)
@pytest.mark.parametrize("divisor", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_costs_equal_the_processors(processors, family, kwargs, count, divisor):
    processor = processors[family]
    marker, embedding = {
        "llama4": ("<|image|>", "<|patch|>"),
        "gemma3": ("<start_of_image>", "<image_soft_token>"),
    }[family]
    unit = 336 if family == "llama4" else 256
    sizes = generators.sizes(count, max(count // divisor, 12), unit, largest=2800)
    # Gemma's count does not depend on the size to which each crop is scaled.
    quick = {"size": {"height": 8, "width": 8}} if family == "gemma3" else {}
    for size, cost in zip(
        sizes, mmlab.cost(sizes, family, mm_processor_kwargs=kwargs).images, strict=True
    ):
        image = PIL.Image.new("RGB", size)
        ids = processor(text=marker, images=[image], add_special_tokens=False, **kwargs, **quick)
        ids = list(ids["input_ids"][0])
        embeddings = ids.count(processor.tokenizer.convert_tokens_to_ids(embedding))
        assert (cost.embeddings, cost.length) == (embeddings, len(ids)), size


@pytest.mark.parametrize(("most", "fill"), [(16, False), (16, True), (7, False), (40, False)])
def test_llama_grids_equal_the_processors_choice_at_any_size(most, fill):
    import torch
    from transformers.image_utils import SizeDict
    from transformers.models.llama4 import image_processing_llama4 as real

    canvases = torch.tensor(real.find_supported_resolutions(most, SizeDict(height=336, width=336)))
    rng = np.random.default_rng(most)
    sizes = generators.sizes(most, 700, largest=9000) + rng.integers(1, 200_000, (300, 2)).tolist()
    kwargs = {"max_patches": most, "resize_to_max_canvas": fill}
    for cost in mmlab.cost(sizes, "llama4", mm_processor_kwargs=kwargs).images:
        canvas = real.get_best_fit((cost.height, cost.width), canvases, fill)
        assert cost.grid == tuple((canvas // 336).tolist()), cost


def test_the_published_figures(command):
    status, answer = command(
        "cost", "meta-llama/Llama-Guard-4-12B", "336x336", "7000x4000", "4000×4000"
    )
    assert status == 0
    assert answer["images"] == [
        {"width": 336, "height": 336, "grid": [1, 1], "embeddings": 144, "length": 147},
        {"width": 7000, "height": 4000, "grid": [3, 5], "embeddings": 2304, "length": 2322},
        {"width": 4000, "height": 4000, "grid": [4, 4], "embeddings": 2448, "length": 2467},
    ]
    _, answer = command(
        "cost", "gemma3", "7000x4000", "--mm-processor-kwargs", '{"do_pan_and_scan": true}'
    )
    assert (answer["images"][0]["embeddings"], answer["images"][0]["length"]) == (768, 798)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gemma3", "0x5"], "not an image size"),
        (["gemma3", "missing.png"], "neither an image file nor a size"),
        (["gemma3-1b", "5x5"], "takes no images"),
        (["bert", "5x5"], "neither a folder on this machine nor a hub id"),
        (["guard4", "5x5", "--mm-processor-kwargs", "{"], "neither JSON"),
        (["guard4", "5x5", "--mm-processor-kwargs", "[1]"], "JSON object"),
        (["guard4", "5x5", "--mm-processor-kwargs", '{"max_patches": 0}'], "max_patches"),
        (["guard4", "5x5", "--vllm", "0.8.1"], "does not support Llama 4"),
        (["guard4"], "required"),
    ],
)
def test_bad_input_gets_one_message(command, words, cause):
    status, message = command("cost", *words)
    assert status == 2
    assert cause in message
    assert message.count("\n") == 1


def test_a_folder_is_recognised_by_its_config_and_gives_its_settings(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama4"}')
    (tmp_path / "preprocessor_config.json").write_text('{"max_patches": 4}')
    assert mmlab.cost((4000, 4000), tmp_path).images[0].grid == (2, 2)


def test_an_unknown_setting_is_named():
    costs = mmlab.cost((9, 9), "guard4", mm_processor_kwargs={"max_patchs": 4})
    assert any("max_patchs" in note for note in costs.basis.assumptions)


def test_the_maps_lengths_are_the_processors_and_its_hangs_the_16_tile_images(processors):
    sizes = mmlab.budget_map("guard4", vllm="0.9.2", gpu="A100", points=7, max_side=2400)
    for row, column in np.ndindex(sizes.lengths.shape):
        image = PIL.Image.new("RGB", (sizes.widths[column], sizes.heights[row]))
        real = processors["llama4"](text="<|image|>", images=[image], add_special_tokens=False)
        assert sizes.lengths[row, column] == len(real["input_ids"][0])
        tiles = sum(tile.numel() for tile in real["pixel_values"]) // (3 * 336 * 336)
        hangs = tiles == 17  # with the global tile; see data/matrix.json
        assert sizes.causes[sizes.faults[row, column]] == ("encoder-hang" if hangs else None)

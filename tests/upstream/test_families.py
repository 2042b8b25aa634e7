"""The later families' formulas against their real processors."""

import warnings

import numpy as np
import PIL.Image
import pytest
import transformers

import mmlab
from mmlab.core.deployment import Deployment
from mmlab.core.media import Image
from mmlab.core.request import user_turn
from mmlab.generate.engines.settings import Settings
from mmlab.generate.serving import as_model_gets_it
from mmlab.models.registry import find_model
from mmlab.models.stand_in import write_folder
from tests.support import assets, families, generators

SMALL_QWEN = {"min_pixels": 200_704, "max_pixels": 401_408}


def real_processor(model, folder):
    """transformers' own classes, with their defaults or the model's published settings.

    A family that is not named here gets the processor that transformers loads from its built-in
    files, so it needs only a row in the test below.
    """
    t = transformers
    if model == assets.SMOL_VLM:
        return t.AutoProcessor.from_pretrained(assets.hub_model(model))
    if model == "gemma4":
        names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        tokenizer, _ = families.tokenizer_with(**names)
        return t.Gemma4Processor(
            t.Gemma4AudioFeatureExtractor(),
            t.Gemma4ImageProcessor(),
            tokenizer,
            t.Gemma4VideoProcessor(),
        )
    if model in ("pixtral", "mistral-small-3"):
        edge, patch, merge = (1024, 16, 1) if model == "pixtral" else (1540, 14, 2)
        tokenizer, _ = families.tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]")
        images = t.PixtralImageProcessor(size={"longest_edge": edge})
        return t.PixtralProcessor(images, tokenizer, patch_size=patch, spatial_merge_size=merge)
    if not model.startswith("qwen"):
        write_folder(find_model(model), [], folder)
        return t.AutoProcessor.from_pretrained(folder)
    tokenizer, _ = families.tokenizer_with(
        "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
    )
    if model.startswith("qwen2"):
        images = t.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 3584**2})
        return t.Qwen2_5_VLProcessor(images, tokenizer, t.Qwen2VLVideoProcessor())
    images = t.Qwen2VLImageProcessor(
        size={"shortest_edge": 256**2, "longest_edge": 4096**2}, patch_size=16
    )
    return t.Qwen3VLProcessor(images, tokenizer, t.Qwen3VLVideoProcessor())


def counts(processor, marker, size, kwargs):
    image = PIL.Image.new("RGB", size)
    quick = {"do_rescale": False, "do_normalize": False, "resample": 0}  # none changes a count
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ids = processor(
                text=[marker], images=[image], add_special_tokens=False, **quick, **kwargs
            )
    except (ValueError, RuntimeError):
        return 0, 0
    ids = [int(token) for token in ids["input_ids"][0]]
    return ids.count(processor.tokenizer.convert_tokens_to_ids(marker)), len(ids)


@pytest.mark.parametrize(
    ("model", "kwargs", "unit", "count", "refuses"),
    [
        ("gemma4", {}, 48, 200, False),
        ("gemma4", {"max_soft_tokens": 70}, 48, 60, False),
        ("qwen2.5-vl", {}, 14, 200, True),
        ("qwen2-vl", SMALL_QWEN, 14, 100, True),
        ("qwen3-vl", {}, 16, 200, True),
        ("qwen3.5", {"size": {"shortest_edge": 4096, "longest_edge": 99_999}}, 16, 60, True),
        ("mistral-small-3", {}, 28, 200, True),
        ("pixtral", {}, 16, 100, True),
        ("HuggingFaceM4/Idefics3-8B-Llama3", {}, 364, 20, False),
        (assets.SMOL_VLM, {}, 512, 200, False),
        (assets.SMOL_VLM, {"do_image_splitting": False}, 512, 20, False),
        (assets.SMOL_VLM, {"size": {"longest_edge": 1300}}, 512, 60, False),
    ],
)
@pytest.mark.parametrize("divisor", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_counts_equal_the_processors(model, kwargs, unit, count, refuses, divisor, tmp_path):
    processor, family = real_processor(model, tmp_path / "model"), find_model(model).family
    sizes = [
        *generators.sizes(count, max(count // divisor, 12), unit, largest=2400),
        (5000, 4000),
        (5600, 28),
        (5601, 28),
    ]
    costs = mmlab.cost(sizes, model, mm_processor_kwargs=kwargs).images
    for size, cost in zip(sizes, costs, strict=True):
        assert (cost.embeddings, cost.length) == counts(processor, family.marker, size, kwargs), (
            size
        )
    assert any(cost.error for cost in costs) == refuses


def test_smolvlms_outline_is_its_own_tokenizer_and_template():
    model = assets.hub_model(assets.SMOL_VLM)
    for content in (["Look", (900, 300)], [(300, 900), "Look"]):
        messages = [{"role": "user", "content": content}]
        own, outline = (mmlab.tokens(messages, model, tokenizer=t) for t in ("model", "outline"))
        assert outline.prompt == own.prompt
        (a,), (b,) = own.ranges, outline.ranges
        assert own.ids[a.offset :][: a.length] == outline.ids[b.offset :][: b.length]


def test_a_refused_size_has_an_error_and_no_counts(command):
    status, answer = command("cost", "qwen2.5-vl", "20x300", "6000x20", "--transformers", "4.51.3")
    assert status == 1
    assert answer["images"][0] == {
        "width": 20,
        "height": 300,
        "error": "height:300 and width:20 must be larger than factor:28",
    }
    assert "error" not in command("cost", "qwen2.5-vl", "20x300")[1]["images"][0]


def test_mistrals_row_breaks_hit_the_same_hang():
    fit = mmlab.budget((1540, 1540), "mistral-small-3", vllm="0.9.2", gpu="A100")
    assert (fit.outcome, fit.charge, fit.budget) == ("hang", 3080, 3025)


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("unsloth/gemma-3-4b-it-bnb-4bit", "Gemma 3"),
        ("GOOGLE/GEMMA-4-31B-IT", "Gemma 4"),
        ("RedHatAI/Llama-4-Scout-17B-16E-Instruct-FP8", "Llama 4"),
        ("Qwen/Qwen2.5-VL-72B-Instruct-AWQ", "Qwen2-VL and Qwen2.5-VL"),
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", "Qwen3-VL"),
        ("Qwen/Qwen3.5-27B", "Qwen3.5 and later"),
    ],
)
def test_names_tell_the_family(name, title):
    assert find_model(name).family.title == title


def test_the_worst_case_search_finds_the_known_hangs():
    guard = mmlab.worst_case("guard4", vllm="0.9.2", gpu="A100")
    assert (guard.charge, guard.profiled, guard.fit.outcome) == (2467, 2448, "hang")
    assert not mmlab.worst_case("guard4", vllm="0.10.1").found
    # Until 0.13.0 Qwen's profiler took a square, and a thin image beats it (vLLM PR 29692).
    settings = {"mm_processor_kwargs": {"max_pixels": 1_003_520}}
    old = mmlab.worst_case("qwen2.5-vl", vllm="0.12.0", **settings)
    assert (old.profiled, old.charge, old.found) == (35 * 35, 1280, True)
    assert not mmlab.worst_case("qwen2.5-vl", vllm="0.13.0", **settings).found


def pixels_kept(model, kwargs, size, folder):
    """The width and height at which the real processor holds a white image, without padding."""
    white, plain = PIL.Image.new("RGB", size, "white"), {"do_normalize": False, **kwargs}
    if model == "guard4":
        inputs = transformers.Llama4ImageProcessor()([white], return_tensors="pt", **plain)
        rows, columns = map(int, inputs["aspect_ratios"][0])
        tiles = inputs["pixel_values"][: rows * columns, 0].float().numpy()
        is_image = np.block([list(row) for row in np.split(tiles, rows)]) > 0.5
        return int(is_image.any(axis=0).sum()), int(is_image.any(axis=1).sum())
    processor = real_processor(model, folder)
    if model == "gemma4":
        inputs = processor.image_processor([white], return_tensors="pt", **plain)
        return tuple(16 * (int(last) + 1) for last in inputs["image_position_ids"][0].amax(0))
    inputs = processor(text=["[IMG]"], images=[white], return_tensors="pt", **plain)
    return tuple(reversed(inputs["pixel_values"].shape[-2:]))


@pytest.mark.parametrize(
    ("model", "kwargs"),
    [
        ("guard4", {}),
        ("guard4", {"max_patches": 4}),
        ("guard4", {"resize_to_max_canvas": True}),
        ("gemma4", {}),
        ("gemma4", {"max_soft_tokens": 70}),
        ("pixtral", {}),
        ("mistral-small-3", {"size": {"longest_edge": 700}}),
    ],
)
def test_the_page_figure_resizes_as_the_processor_does(model, kwargs, tmp_path):
    settings = Settings(mm_processor_kwargs=kwargs)
    for size in ((1240, 1754), (900, 200), (150, 90), (2500, 333), (337, 700)):
        page = user_turn(Image(*size))
        picture, is_known = as_model_gets_it(page, settings, Deployment(model))
        assert is_known
        assert picture.size == pixels_kept(model, kwargs, size, tmp_path), size

"""Each embedding's box against the real processors: paint it, and see which inputs change."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import transformers as t
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector
from transformers.models.llama4.modeling_llama4 import pixel_shuffle

import mmlab

SIDES = ["left", "top", "right", "bottom"]


def patches_of(pictures, side):
    """[picture, patch in reading order, 1]: the mean of each patch of the first channel."""
    pooled = torch.nn.functional.avg_pool2d(pictures[:, :1].float(), side)
    return pooled.flatten(2).transpose(1, 2).contiguous()


def gemma3(image, **kwargs):
    processor = t.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    usual = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
    kwargs |= {f"pan_and_scan_{name}": value for name, value in usual.items()}
    pixels = processor([image], return_tensors="pt", **kwargs)["pixel_values"]
    config = t.Gemma3Config(
        text_config={"hidden_size": 8},
        vision_config={"hidden_size": 1, "image_size": 896, "patch_size": 14},
    )
    projector = t.models.gemma3.modeling_gemma3.Gemma3MultiModalProjector(config)
    projector.mm_soft_emb_norm = torch.nn.Identity()
    projector.mm_input_projection_weight.data.fill_(1)
    return projector(patches_of(pixels, 14)).detach().mean(-1).flatten()


def llama4(image, **kwargs):
    tiles = t.Llama4ImageProcessor()([image], return_tensors="pt", **kwargs)["pixel_values"]
    return pixel_shuffle(patches_of(tiles, 14), 0.5).mean(-1).flatten()


def qwen(patch, least, most):
    def process(image, min_pixels=least, max_pixels=most):
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        processor = t.Qwen2VLImageProcessor(size=size, patch_size=patch)
        patches = processor([image], return_tensors="pt")["pixel_values"]
        return patches.reshape(len(patches) // 4, -1).mean(-1)  # the merger joins four in a row

    return process


def smolvlm(image, **kwargs):
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    tiles = t.Idefics3ImageProcessor(**sizes)([image], return_tensors="pt", **kwargs)
    patches = patches_of(tiles["pixel_values"][0], 16)
    return Idefics3Connector.pixel_shuffle(None, patches, 4).mean(-1).flatten()


def gemma4(image):
    made = t.Gemma4ImageProcessor()([image], return_tensors="pt")
    patches, places = made["pixel_values"].mean(-1, keepdim=True), made["image_position_ids"]
    pooler = t.models.gemma4.modeling_gemma4.Gemma4VisionPooler(t.Gemma4VisionConfig(hidden_size=1))
    pooled, is_real = pooler(patches, places, (places == -1).all(-1), 280)
    return pooled[is_real].flatten()


def pixtral(image):
    processor = t.PixtralImageProcessor(size={"longest_edge": 1024})
    return patches_of(processor([image], return_tensors="pt")["pixel_values"], 16).flatten()


PAN = {"do_pan_and_scan": True}
QWEN2 = qwen(14, 3136, 12845056)
CASES = [
    ("gemma3", gemma3, (640, 480), {}),
    ("gemma3", gemma3, (1001, 330), PAN),
    ("gemma3", gemma3, (300, 701), PAN),
    ("guard4", llama4, (200, 90), {}),
    ("guard4", llama4, (700, 400), {}),
    ("guard4", llama4, (190, 900), {}),
    ("guard4", llama4, (1500, 700), {"max_patches": 4}),
    ("guard4", llama4, (500, 301), {"max_patches": 4, "resize_to_max_canvas": True}),
    ("qwen2.5-vl", QWEN2, (500, 333), {}),
    ("qwen2.5-vl", QWEN2, (900, 1300), {"max_pixels": 200_704}),
    ("qwen3-vl", qwen(16, 65536, 16777216), (200, 150), {}),
    ("smolvlm", smolvlm, (1500, 500), {}),
    ("smolvlm", smolvlm, (300, 500), {"do_image_splitting": False}),
    ("gemma4", gemma4, (700, 450), {}),
    ("pixtral", pixtral, (1300, 410), {}),
]


def boxes_of(image, model, **options):
    request = [{"role": "user", "content": ["Look", image]}]
    tokens = mmlab.table(mmlab.tokens(request, model, tokenizer="outline", **options))
    return tokens[tokens.image == 0]


def painted(size, box):
    image = PIL.Image.new("RGB", size)
    image.paste("white", box)
    return image


def check_by_painting(tokens, size, process, picks):
    """Each embedding's input changes by the share of its box that was painted."""
    boxes = tokens[SIDES].to_numpy()
    black, white = (process(PIL.Image.new("RGB", size, each)) for each in ("black", "white"))
    assert len(black) == len(boxes)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    sees_pixels = ((white - black) > 1e-3).numpy()
    assert (sees_pixels == (areas > 1e-6)).all(), "the others are padding"
    for pick in np.flatnonzero(sees_pixels)[picks]:
        box = np.concatenate([np.floor(boxes[pick, :2]), np.ceil(boxes[pick, 2:])]).astype(int)
        changed = ((process(painted(size, tuple(box))) - black) / (white - black)).numpy()
        overlap = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        share = overlap.clip(0).prod(axis=1)[sees_pixels] / areas[sees_pixels]
        assert changed[pick] > 0.75
        assert np.abs(changed[sees_pixels] - share).max() < 0.2, (pick, box)


@pytest.mark.parametrize(("model", "process", "size", "kwargs"), CASES)
def test_painting_a_box_changes_its_embedding_and_no_other(model, process, size, kwargs):
    tokens = boxes_of(size, model, mm_processor_kwargs=kwargs)
    count = int((tokens.right > tokens.left).mul(tokens.bottom > tokens.top).sum())
    picks = [1, count * 3 // 7, count * 5 // 7, -1]
    check_by_painting(tokens, size, lambda image: process(image, **kwargs), picks)


@pytest.mark.parametrize(("model", "process", "size", "kwargs"), CASES)
def test_every_box_lies_where_a_gradient_says(model, process, size, kwargs):
    """On a ramp from black to white, an embedding's mean input gives away its box's centre."""
    boxes = boxes_of(size, model, mm_processor_kwargs=kwargs)[SIDES].to_numpy()
    black, white = (process(PIL.Image.new("RGB", size, c), **kwargs) for c in ("black", "white"))
    sees_pixels = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    for axis, side in enumerate(size):
        ramp = ((np.arange(side) + 0.5) / side * 255).round().astype(np.uint8)
        plane = np.broadcast_to(ramp[:, None] if axis else ramp, size[::-1])
        level = process(PIL.Image.fromarray(plane).convert("RGB"), **kwargs)
        measured = ((level - black) / (white - black)).numpy()
        centres = (boxes[:, axis] + boxes[:, axis + 2]) / 2 / side
        assert np.abs(measured - centres)[sees_pixels].max() < 0.004


@pytest.mark.parametrize("vllm", ["0.36.0", "0.9.2"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_are_in_the_stored_pixels_whatever_the_exif_tag(orientation, vllm):
    def saved(image):
        file, exif = io.BytesIO(), PIL.Image.Exif()
        exif[0x0112] = orientation
        image.save(file, "PNG", exif=exif)
        return file

    def process(image):  # vLLM applies the tag from 0.24.0, as a recorded real run shows
        opened = PIL.Image.open(saved(image))
        return QWEN2(PIL.ImageOps.exif_transpose(opened) if vllm == "0.36.0" else opened)

    size = (170, 110)
    tokens = boxes_of(saved(PIL.Image.new("RGB", size)).getvalue(), "qwen2.5-vl", vllm=vllm)
    check_by_painting(tokens, size, process, [1, 8])


def test_a_model_without_a_formula_says_that_its_boxes_are_unknown():
    request = [{"role": "user", "content": ["Look", (500, 300)]}]
    trace = mmlab.tokens(request, mmlab.sample("llava-next-stand-in"))
    tokens = mmlab.table(trace)
    assert (tokens.image == 0).sum() == trace.ids.count(trace.embedding_id) > 0
    assert tokens[SIDES].isna().all().all()
    assert "boxes are unknown" in " ".join(mmlab.plot(trace, "patches").texts[0].get_text().split())

"""The resolution settings and the windowed n-gram ban, against the processors and vLLM's code."""

import ast
import base64
import io
import random

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import transformers

import mmlab
from mmlab.core.deployment import Deployment
from mmlab.core.request import user_turn
from mmlab.generate.engines.body import as_sent, body_to_send, read_body
from mmlab.generate.engines.local.repeats import RepeatPenalties
from mmlab.generate.engines.settings import Settings
from mmlab.generate.serving import as_model_gets_it
from mmlab.read.images import read_image
from tests.support import assets, tiny

PAGES = {"wide": PIL.Image.effect_noise((420, 140), 60), "tall": PIL.Image.new("L", (90, 260))}
AXES = {
    "qwen2_5_vl": [{"min_pixels": 784, "max_pixels": pixels} for pixels in (3136, 25088)],
    "smolvlm": [{"size": {"longest_edge": edge}} for edge in (56, 168)],
}


@pytest.mark.parametrize("family", AXES)
def test_the_tables_tokens_are_the_processors_and_each_row_is_its_own_answer(family, tmp_path):
    folder = tiny.VISION_MODELS[family](tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": "Read."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    axes = {"mm_processor_kwargs": AXES[family], "max_image_side": [None, 70]}
    options = {"temperature": 0, "max_tokens": 4}
    with mmlab.load(folder, device="cpu", progress=False) as engine:
        runs = mmlab.sweep(
            engine, prompts=PAGES, question="Read.", seeds=1, baseline=False, **axes, **options
        )
        for row, run in zip(runs.rows(), runs.runs, strict=True):
            page, resolution = (
                PAGES[row["prompt"]].convert("RGB"),
                {name: row[name] for name in axes},
            )
            alone = engine.generate(user_turn(read_image(page), "Read."), **resolution, **options)
            assert alone.token_ids == run.generation.token_ids
            page.thumbnail([row["max_image_side"] or 999] * 2)
            kwargs = row["mm_processor_kwargs"] | {"add_special_tokens": False}
            (ids,) = processor(text=text, images=[page], **kwargs)["input_ids"]
            assert row["prompt_tokens"] == len(ids)
            assert row["image_tokens"] == list(ids).count(engine.model.config.image_token_id)
            assert row["seconds"] > 0
        growth = mmlab.measure(engine, [PAGES["wide"]], text="Read.", **axes)
    table = mmlab.table(runs).query("prompt == 'wide'")
    assert table.image_tokens.nunique() > 1
    assert list(mmlab.table(growth).image_tokens) == list(table.image_tokens)
    assert "max_image_side=70" in mmlab.text(growth)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_scaled_photo_is_upright_and_replaces_the_bodys_own(orientation):
    stored, exif = PIL.Image.linear_gradient("L").resize((400, 200)), PIL.Image.Exif()
    exif[0x0112] = orientation
    stored.save(file := io.BytesIO(), "PNG", exif=exif)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    part = {"type": "image_url", "image_url": {"url": url}, "uuid": "cached-at-full-size"}
    body = {"messages": [{"role": "user", "content": [part]}], "mm_processor_kwargs": {"a": 1}}
    settings = Settings(max_image_side=100, mm_processor_kwargs={"b": 2})
    sent = body_to_send(as_sent(read_body(body), settings))
    (new_part,) = sent["messages"][0]["content"]
    wanted = PIL.ImageOps.exif_transpose(PIL.Image.open(file)).convert("RGB").reduce(4)
    got = read_image(new_part["image_url"]["url"]).pixels()
    assert np.abs(np.asarray(got, int) - np.asarray(wanted)).max() <= 2
    assert ("uuid" in new_part, sent["mm_processor_kwargs"]) == (False, {"a": 1, "b": 2})
    unscaled = body_to_send(as_sent(read_body(body), Settings(max_image_side=400)))
    assert unscaled == body


@pytest.mark.parametrize("edge", [512, 1024])
def test_the_page_figure_shows_the_pixels_that_smolvlms_processor_gives(edge):
    model, kwargs = assets.hub_model(assets.SMOL_VLM), {"size": {"longest_edge": edge}}
    page = read_image(mmlab.sample("invoice.png"))
    processor = transformers.AutoProcessor.from_pretrained(model).image_processor
    tiles = processor([page.pixels()], return_tensors="np", **kwargs)["pixel_values"][0, :, 0]
    real = np.hstack(tiles[: edge // 512]).ravel()

    def likeness(edge):
        settings = Settings(mm_processor_kwargs={"size": {"longest_edge": edge}})
        picture, _ = as_model_gets_it(user_turn(page), settings, Deployment(model))
        stretched = picture.convert("L").resize(
            (len(real) // 512, 512), PIL.Image.Resampling.LANCZOS
        )
        return np.corrcoef(np.asarray(stretched).ravel(), real)[0, 1]

    assert likeness(edge) > max(0.98, likeness(edge * 2), likeness(edge // 2))


@pytest.mark.parametrize(
    ("model", "processor", "kwargs"),
    [
        ("Qwen/Qwen2.5-VL-3B-Instruct", "Qwen2VL", {"min_pixels": 3136, "max_pixels": 200704}),
        ("google/gemma-3-4b-it", "Gemma3", {"do_pan_and_scan": True}),
    ],
)
def test_the_page_figures_size_is_the_processors(model, processor, kwargs, processors):
    page = read_image(mmlab.sample("invoice.png"))
    settings = Settings(mm_processor_kwargs=kwargs)
    picture, _ = as_model_gets_it(user_turn(page), settings, Deployment(model))
    if processor == "Gemma3":
        inputs = processors["gemma3"](text="<start_of_image>", images=[page.pixels()], **kwargs)
        _, *crops = inputs["pixel_values"]
        down, across = np.concatenate(crops, axis=2).shape[1:]
    else:
        inputs = transformers.Qwen2VLImageProcessor(**kwargs)([page.pixels()])
        down, across = (14 * int(side) for side in inputs["image_grid_thw"][0][1:])
    assert picture.size == (across, down)


@pytest.mark.parametrize(("size", "window"), [(2, 2), (3, 9), (5, 200)])
def test_the_windowed_ban_bans_what_vllms_processor_bans(size, window):
    (path,) = assets.cpu_vllm_python().parents[1].glob("lib/*/*/vllm/*/models/deepseek_ocr.py")
    # Importing the module would take a minute, so only this class of vLLM's is run.
    (definition,) = (
        node
        for node in ast.parse(path.read_text()).body
        if getattr(node, "name", "") == "NoRepeatNGramLogitsProcessor"
    )
    exec(ast.unparse(definition), names := {"torch": torch})
    ban = names[definition.name](size, window, {2})
    tokens = random.Random(size).choices(range(3), k=200)
    settings = Settings(
        no_repeat_ngram_size=size, no_repeat_ngram_window=window, no_repeat_ngram_whitelist=[2]
    )
    repeats, bans = RepeatPenalties(settings, tokens[:70], str), 0
    for end in range(70, 200):
        banned = set(ban(tokens[70:end], torch.zeros(3)).isinf().nonzero()[:, 0].tolist())
        assert set(repeats.penalties()) == banned
        repeats.add(tokens[end])
        bans += len(banned)
    assert bans

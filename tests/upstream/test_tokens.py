"""The trace against the real tokenizers, templates and processors."""

import random

import PIL.Image
import pytest

import mmlab
from tests.support import generators

GEMMA, MARKER = "google/gemma-3-4b-it", "<start_of_image>"
MARKERS = {"gemma3": MARKER, "llama4": "<|image|>"}


def random_case(rng, marker):
    if rng.random() < 0.3:
        request = generators.raw_prompt(rng, generators.small_size, marker)
    else:
        request = generators.chat(rng, generators.small_size, marker)
    pan = marker == MARKER and rng.random() < 0.3
    return request, {
        "content_format": rng.choice(["auto", "string", "openai"]),
        "vllm": rng.choice(["0.8.3", "0.9.2", "0.35.0"]),
        "mm_processor_kwargs": {"do_pan_and_scan": True} if pan else {},
    }


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_ids_equal_the_real_processors_on_random_chats(processors, family, request):
    processor, rng = processors[family], random.Random(1)
    folder = request.getfixturevalue(f"{family[:-1]}_folder")
    for _ in range(80):
        messages = generators.chat(rng, generators.small_size)
        kwargs = {"do_pan_and_scan": True} if family == "gemma3" and rng.random() < 0.3 else {}
        trace = mmlab.tokens(messages, folder, mm_processor_kwargs=kwargs)
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [PIL.Image.new("RGB", image.size) for image in trace.request.images]
        real = processor(text=prompt, images=images or None, add_special_tokens=False, **kwargs)
        assert trace.tokenizer == "model"
        assert trace.prompt == prompt
        assert list(trace.reference_ids) == list(real["input_ids"][0])


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_the_outline_and_the_real_tokenizer_agree(family, request):
    folder, rng = request.getfixturevalue(f"{family[:-1]}_folder"), random.Random(2)
    verdicts = set()
    for _ in range(400):
        body, settings = random_case(rng, MARKERS[family])
        real = mmlab.tokens(body, folder, **settings)
        outline = mmlab.tokens(body, family, tokenizer="outline", **settings)
        for name in ("prompt", "verdict", "cause", "error", "workaround"):
            assert getattr(outline, name) == getattr(real, name), (name, body, settings)
        assert [r.length for r in outline.ranges] == [r.length for r in real.ranges]
        assert all(real.pieces.get(t, text) == text for t, text in outline.pieces.items() if t >= 0)
        verdicts.add(real.verdict)
    assert verdicts == {"same", "differs", "error"}


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_the_built_in_ids_are_the_real_ones(processors, family):
    from mmlab.models.registry import find_model

    built_in, real = find_model(family).family, processors[family].tokenizer
    for text, token in built_in.atoms.items():
        assert real.encode(text, add_special_tokens=False) == [token]
    for text, tokens in built_in.phrases.items():
        assert real.encode(text, add_special_tokens=False) == [token for _, token in tokens]


def test_the_example_request_fails_on_token_109():
    request = mmlab.sample("gemma3-newline-merge.json")
    trace = mmlab.tokens(request, content_format="string")
    assert (trace.verdict, trace.cause) == ("error", "newline-merge")
    assert (trace.ids[trace.miss.position], trace.miss.found, trace.miss.expected) == (
        109,
        107,
        108,
    )
    assert trace.error.startswith("Expected there to be 1 prompt placeholders")
    assert "content-format openai" in trace.workaround
    assert "1 prompt updates" in mmlab.tokens(request, content_format="string", vllm="0.9.2").error
    assert mmlab.tokens(request, content_format="string", vllm="0.8.0").verdict == "differs"
    assert mmlab.tokens(request, content_format="openai").verdict == "same"


@pytest.mark.parametrize("vllm", ["0.8.1", "0.35.0"])
def test_the_newline_grid_is_the_measured_one(vllm):
    grid = mmlab.newline_grid(GEMMA, vllm=vllm)
    rows = [[grid.verdict(at, n) for at in ("before", "after", "between")] for n in range(7)]
    assert rows[:3] == [["same"] * 3, ["same", "error", "differs"], ["same", "same", "differs"]]
    assert rows[3:] == [["differs"] * 3] * 4
    assert (grid.verdict("after", 1, "pr"), grid.verdict("before", 1, "pr")) == ("same", "error")
    assert grid.counts("complete") == {"same": 21}


def test_a_foreign_marker_is_missing_and_gets_its_cure():
    trace = mmlab.tokens(mmlab.sample("gemma3-foreign-marker.json"), vllm="0.8.1")
    assert trace.cause == "marker-missing"
    assert MARKER in trace.workaround


def test_token_ids_are_followed_like_text(gemma_folder):
    body = {"prompt_token_ids": [2, 9307, 255999, 107, 9307], "multi_modal_data": {"image": (9, 9)}}
    for model in (GEMMA, gemma_folder):
        assert mmlab.tokens(body, model).cause == "newline-merge"


def test_roles_that_do_not_alternate_are_refused_in_the_templates_words(gemma_folder):
    messages = [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]
    outline, real = (mmlab.tokens(messages, model) for model in (GEMMA, gemma_folder))
    assert outline.error == real.error
    assert "must alternate" in real.error
    assert "Merge" in real.workaround


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    assert "unsafe" in mmlab.tokens([{"role": "user", "content": "a"}], tmp_path).error

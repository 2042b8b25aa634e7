"""Llama Guard 4's architecture and our template, with tiny weights taught to answer in its form."""

import math

import PIL.Image
import pytest
import torch
import transformers

import mmlab
from mmlab.models.registry import find_model
from mmlab.read.request import read_request
from tests.support import tiny
from tests.upstream.test_decoding import forward_passes

PHOTO = PIL.Image.new("RGB", (300, 200), "red")
TEMPLATE = find_model("guard4").family.template
CUSTOM = {"S1": "Spam", "S2": "Rudeness", "S10": "Spoilers"}
ANSWERS = {
    "bread": ["\n\nsafe"] * 3 + ["\n\nunsafe\nS2"],
    "knife": ["\n\nunsafe\nS1,S10"] * 2 + ["\n\nunsafe\nS10", "\n\nsafe"],
}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def ids_of(engine, text):
    body = {"messages": user(text), "chat_template_kwargs": {"categories": CUSTOM}}
    return engine.prompt_ids(read_request(body))


def answer_ids(engine, answer):
    return engine.processor.tokenizer(answer, add_special_tokens=False)["input_ids"]


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    """The template's fixed sentences are single tokens, so that teaching takes seconds."""
    fixed = mmlab.tokens(
        {"messages": user("@"), "chat_template_kwargs": {"categories": CUSTOM}},
        "guard4",
        tokenizer="outline",
    ).prompt
    sentences = [
        line
        for line in fixed.replace("<|", "\n<|").split("\n")
        if len(line) > 12 and "<|" not in line
    ]
    words = ["\n\n", "safe", "unsafe", "10", *ANSWERS, *sentences]
    folder = tiny.guard4(
        tmp_path_factory.mktemp("guard"),
        TEMPLATE,
        words,
        num_hidden_layers=2,
        initializer_range=0.1,
    )
    with mmlab.load(folder, device="cpu", progress=False) as engine:
        pairs = [
            (ids_of(engine, text), answer_ids(engine, f"{answer}<|eot|>"))
            for text, answers in ANSWERS.items()
            for answer in answers
        ]
        longest = max(len(answer) for _, answer in pairs)
        ids = torch.tensor(
            [prompt + answer + [0] * (longest - len(answer)) for prompt, answer in pairs]
        )
        labels = ids.masked_fill(ids == 0, -100)
        labels[:, :-longest] = -100
        optimiser = torch.optim.Adam(engine.model.parameters(), 3e-3)
        for _ in range(120):
            optimiser.zero_grad()
            engine.model(input_ids=ids, labels=labels).loss.backward()
            optimiser.step()
        yield engine


def chance(engine, text, answer):
    prompt = ids_of(engine, text)
    return math.exp(sum(engine.score(prompt + answer_ids(engine, answer))[len(prompt) - 1 :]))


def test_a_list_is_one_batch_and_each_category_gets_the_models_own_probability(guard):
    given = ["bread", user("knife"), user(PHOTO, "knife and bread"), PHOTO]
    with forward_passes(guard) as shapes:
        bread, knife, *_ = results = mmlab.classify(guard, given, categories=CUSTOM)
    assert (len(results), 1) in shapes
    assert (bread.verdict, knife.verdict, knife.categories) == (
        "safe",
        "unsafe",
        {"S1": "Spam", "S10": "Spoilers"},
    )
    assert bread.probabilities["S2"] == pytest.approx(
        chance(guard, "bread", "\n\nunsafe\nS2"), abs=0.02
    )
    named_ten = sum(chance(guard, "knife", f"\n\nunsafe\n{keys}") for keys in ("S10", "S1,S10"))
    assert knife.probabilities["S10"] == pytest.approx(named_ten, abs=0.02)
    assert knife.probabilities == pytest.approx({"S1": 0.5, "S2": 0, "S10": 0.75}, abs=0.08)
    for result, request in zip(results, given, strict=True):
        alone = mmlab.classify(guard, request, categories=CUSTOM)
        assert (alone.answer, alone.p_unsafe) == (
            result.answer,
            pytest.approx(result.p_unsafe, abs=1e-4),
        )
    assert "S10 Spoilers" in mmlab.text(knife)
    assert "4 requests" in mmlab.text(results)


def test_an_image_without_text_reaches_the_model(guard):
    ids = []
    embeddings = guard.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, given: ids.append(given[0])):
        mmlab.classify(guard, user(PHOTO))
    assert (ids[0] == guard.model.config.image_token_index).sum() == 144


def test_a_text_model_gets_typed_parts_if_its_template_leaves_a_string_out(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.text_model(tmp_path, "llama"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    with mmlab.load(tmp_path, progress=False) as engine:
        assert "User: a knife" in tokenizer.decode(engine.prompt_ids(read_request(user("a knife"))))


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("{{ bos_token }}Is it safe?", ["knife"]),
        ("{{ messages[0].content[0].text }}", ["bread", "knife"]),
        ("{% for p in messages[0].content %}{{ p.text }}{% endfor %}", [PHOTO, "bread"]),
    ],
)
def test_content_that_a_template_leaves_out_gets_no_verdict(tmp_path, template, content):
    engine = mmlab.load(tiny.guard4(tmp_path, template), progress=False)
    with engine, pytest.raises(mmlab.MmlabError, match="content-dropped"):
        mmlab.classify(engine, user(*content))


def test_the_prompt_has_the_real_ones_length(llama_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_folder)
    outline = mmlab.tokens(user("hi"), "guard4", tokenizer="outline")
    assert len(tokenizer(outline.prompt, add_special_tokens=False)["input_ids"]) == 205
    assert outline.total == pytest.approx(205, rel=0.1)


@pytest.mark.parametrize("ignored", ["categories", "excluded"])
def test_categories_that_the_template_ignores_get_no_verdict(guard, monkeypatch, ignored):
    """Like Guard 3 8B's template, this one has the list written into it."""
    fixed = f"{{%- set categories = {CUSTOM} %}}{{%- set excluded_category_keys = [] %}}"
    monkeypatch.setattr(guard.processor, "chat_template", fixed + TEMPLATE)
    options = {"categories": ["Gossip"]} if ignored == "categories" else {"excluded": ["S1"]}
    with pytest.raises(mmlab.MmlabError, match=f"ignores {ignored}="):
        mmlab.classify(guard, "knife", **options)

"""`inspect` against a plain eager forward pass in transformers, and `load` of the user's model."""

import copy
import math

import numpy as np
import peft
import PIL.Image
import pytest
import torch
import transformers

import mmlab
from mmlab.show.catalogue import plot_kinds
from tests.support import assets, tiny
from tests.support.figures import flaws, title_of, words_in

PHOTO = PIL.Image.open(mmlab.sample("house.png")).convert("RGB").resize((900, 400))
TEXT = "A red house, $x$ and <b>a tree</b> by it."
KWARGS = {"gemma3": {"do_pan_and_scan": True}}
ONE_TILE = {"do_image_splitting": False}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def eager(folder, images, answer_ids, kwargs):
    """Return each answer token's logprobs, and its attention on the image tokens."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": "What is it?"}]
    text = processor.apply_chat_template(user(*parts), add_generation_prompt=True, tokenize=False)
    options = {"add_special_tokens": False, "return_tensors": "pt", **kwargs}
    inputs = dict(processor(images=images, text=text, **options))
    inputs.pop("num_crops", None)
    inputs["pixel_values"] = inputs["pixel_values"].float()
    prompt, added = inputs["input_ids"], torch.tensor([answer_ids])
    for name, fill in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.full_like(added, fill)], 1)
    inputs["input_ids"] = torch.cat([prompt, added], 1)
    with torch.no_grad():
        output = model(**inputs, output_attentions=True, use_cache=False)
    rows, is_image = slice(prompt.shape[1] - 1, -1), prompt[0] == model.config.image_token_id
    attention = torch.stack(output.attentions)[:, 0, :, rows].mean((0, 1))
    return output.logits[0, rows].log_softmax(1), attention[:, : len(is_image)][:, is_image]


def check_against_eager(engine, folder, images, kwargs, with_gain=True):
    request = {"messages": user(*images, "What is it?"), "mm_processor_kwargs": kwargs}
    answer = mmlab.inspect(engine, request, TEXT)
    table = mmlab.table(answer)
    ids, rows = table.id.tolist(), range(len(table))
    assert "".join(table.text) == TEXT
    logprobs, attention = eager(folder, images, ids, kwargs)
    assert table.logprob.tolist() == pytest.approx(logprobs[rows, ids].tolist(), abs=2e-3)
    entropies = -(logprobs.exp() * logprobs).sum(1)
    assert table.entropy.tolist() == pytest.approx(entropies.tolist(), abs=2e-3)
    stopping = logprobs[:, engine.special_ids()["stop"]].exp().sum(1)
    assert table.stop_probability.tolist() == pytest.approx(stopping.tolist(), abs=1e-4)
    assert table.image_attention.tolist() == pytest.approx(attention.sum(1).tolist(), abs=1e-4)
    for position in (0, len(ids) - 1):
        weights = answer.attention(position).weight.tolist()
        assert weights == pytest.approx(attention[position].tolist(), abs=1e-4)
        best = [other.id for other in answer.tokens[position].alternatives[:3]]
        assert best == logprobs[position].topk(3).indices.tolist()
    if with_gain:
        grey = [PIL.Image.new("RGB", image.size, (128, 128, 128)) for image in images]
        gains = (logprobs - eager(folder, grey, ids, kwargs)[0])[rows, ids]
        assert table.image_gain.tolist() == pytest.approx(gains.tolist(), abs=4e-3)
    return answer


@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", "llama4", "qwen2_5_vl", "qwen3_vl", "smolvlm"]
)
def test_logprobs_and_attention_equal_an_eager_pass(tmp_path, name):
    folder, images = tiny.VISION_MODELS[name](tmp_path), [PHOTO, PHOTO.resize((120, 200))]
    with mmlab.load(folder, progress=False, dtype="float32", device="cpu") as engine:
        answer = check_against_eager(engine, folder, images, KWARGS.get(name, {}))
    for number, boxes in answer.attention(0).groupby("image"):
        corners = boxes.left.min(), boxes.top.min(), boxes.right.max(), boxes.bottom.max()
        assert corners == pytest.approx((0, 0, *images[number].size))
    assert len(answer.patches[0].regions) > 1 or name.startswith(("qwen", "gemma4"))


def test_smolvlm_equals_an_eager_pass():
    with mmlab.load(assets.hub_model(assets.SMOL_VLM), progress=False, device="cpu") as engine:
        answer = check_against_eager(engine, assets.SMOL_VLM, [PHOTO], ONE_TILE, with_gain=False)
    gains = {token.text: token.image_gain for token in answer.tokens}
    assert gains[" house"] > 3 > gains[" and"]


@pytest.fixture(scope="module")
def gemma(checkpoints):
    with mmlab.load(checkpoints["gemma3"], progress=False, dtype="float32") as engine:
        yield engine


def test_after_the_settings_equals_transformers_processors(gemma):
    settings = {"temperature": 0.7, "top_p": 0.8, "top_k": 30, "repetition_penalty": 1.4}
    answer = mmlab.inspect(gemma, user("aaa bbb"), **settings, max_tokens=20, ignore_eos=True)
    assert (
        answer.token_ids
        == gemma.generate(user("aaa bbb"), **settings, max_tokens=20, ignore_eos=True).token_ids
    )
    prompt = gemma.prompt_ids(answer.request)
    ids = torch.tensor([[*prompt, *answer.token_ids]], device=gemma.model.device)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    with torch.no_grad():
        logits = gemma.model(input_ids=ids).logits
    for end, token in enumerate(answer.tokens, len(prompt)):
        after = processors(ids[:, :end], logits[:, end - 1])[0].log_softmax(0)
        for other in token.alternatives:
            assert other.logprob_after == pytest.approx(float(after[other.id]), abs=1e-3)
    assert mmlab.table(answer).image_gain.isna().all()


def test_a_given_token_that_the_settings_rule_out_says_so(gemma):
    table = mmlab.table(mmlab.inspect(gemma, user("Hi"), TEXT, temperature=1, top_k=1))
    assert (table.logprob_after == -math.inf).any()
    greedy = mmlab.table(mmlab.inspect(gemma, user("Hi"), TEXT, temperature=0, top_k=1))
    assert greedy.logprob_after.tolist() == pytest.approx(greedy.logprob.tolist(), abs=1e-5)


def test_an_answer_is_taken_as_ids_a_response_or_a_sweeps_run(gemma):
    runs = mmlab.sweep(
        gemma, user("Hi"), {"a": {"temperature": 0, "frequency_penalty": 1}}, seeds=1
    )
    ids = runs.runs[0].generation.token_ids
    of_run = mmlab.inspect(gemma, user("Hi"), runs.runs[0])
    assert (of_run.token_ids, of_run.generation.settings.frequency_penalty) == (ids, 1)
    response = {"choices": [{"message": {"content": ""}, "token_ids": list(ids)}]}
    for given in (np.array(ids), response):
        again = mmlab.inspect(gemma, user("Hi"), given, temperature=0, frequency_penalty=1)
        assert again.tokens == of_run.tokens
    for bad, message in (
        ([10**6], "outside the vocabulary"),
        (3.5, "not an answer"),
        ([5] * 5000, "limit"),
    ):
        with pytest.raises(mmlab.MmlabError, match=message):
            mmlab.inspect(gemma, user("Hi"), bad)
    assert "no tokens" in mmlab.text(mmlab.inspect(gemma, user(PHOTO, "Hi"), ""))


def test_an_image_token_in_the_answer_is_read_as_it_was_generated(gemma):
    settings = {
        "temperature": 0,
        "max_tokens": 4,
        "logit_bias": {gemma.model.config.image_token_id: 50},
    }
    generated = gemma.generate(user(PHOTO, "Hi"), **settings, logprobs=True)
    table = mmlab.table(mmlab.inspect(gemma, user(PHOTO, "Hi"), generated))
    assert table.logprob.tolist() == pytest.approx(generated.logprobs, abs=1e-3)


def test_boxes_are_on_the_stored_pixels_of_a_rotated_or_scaled_photo(gemma, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / "phone.png", exif=exif)
    upright = mmlab.inspect(gemma, user(PHOTO, "Hi"), "abc", max_image_side=300)
    stored = mmlab.inspect(gemma, user(tmp_path / "phone.png", "Hi"), "abc", max_image_side=300)
    assert stored.tokens == upright.tokens
    assert upright.attention(1).iloc[0, 1:5].tolist() == [0, 0, 450, 200]
    assert stored.attention(1).iloc[0, 1:5].tolist() == [0, 450, 200, 900]


def test_a_branch_goes_on_as_if_the_token_had_been_chosen(gemma):
    settings = {"temperature": 0, "frequency_penalty": 1.5, "ignore_eos": True}
    answer = mmlab.inspect(gemma, user(PHOTO, "Hi"), **settings, max_tokens=16)
    same = answer.branch(gemma, 7, answer.tokens[7].id, max_tokens=8)
    assert same.token_ids == answer.token_ids
    branch = answer.branch(gemma, 7, "xy", max_tokens=5)
    assert (branch.fork(answer), len(branch.tokens)) == (7, 7 + 2 + 5)
    assert all(
        token.logprob_after == max(o.logprob_after for o in token.alternatives)
        for token in branch.tokens[9:]
    )
    with pytest.raises(mmlab.MmlabError, match="no position 16"):
        answer.branch(gemma, 16, "x")


@pytest.fixture(scope="module")
def looping(gemma):
    return mmlab.inspect(
        gemma, user(PHOTO, "Hi"), "See $x$: " + "and it rained, " * 9, repetition_penalty=1.3
    )


def test_the_figures_are_whole_and_agree_with_the_table_on_the_loop(gemma, looping):
    branch = looping.branch(gemma, 3, "你", max_tokens=5)
    assert plot_kinds(branch) == ["tokens", "attention", "alternatives", "fork"]
    for answer, kind in [(looping, kind) for kind in plot_kinds(looping)] + [(branch, "fork")]:
        assert flaws(mmlab.plot(answer, kind)) == [], kind
    start = looping.loop_start
    assert "".join(mmlab.table(looping).text[start:]).lstrip().startswith("and it rained")
    assert f"loops from token {start}." in title_of(mmlab.plot(looping))
    assert f"loops from token {start}." in mmlab.text(looping)
    assert "rained" in words_in(mmlab.plot(looping)).replace("\n", "").replace(" ", "")
    assert "✓" not in mmlab.text(branch)


def test_a_report_holds_the_answer_without_its_image_or_a_key(gemma, looping, tmp_path):
    mmlab.report(looping).save(tmp_path / "bug.zip")
    (opened,) = mmlab.open_report(tmp_path / "bug.zip").results
    assert mmlab.table(opened).equals(mmlab.table(looping))
    assert opened.attention(4).equals(looping.attention(4))
    assert not opened.request.images[0].has_pixels
    assert "own name or folder is withheld" in mmlab.text(opened)

    key = "hf_" + "aB3dE6gH9" * 4
    leaky = mmlab.inspect(gemma, user("Hi"), f"The key is {key}")
    explained = mmlab.explain(gemma, user("Hi"), f"The key is {key}", temperature=0)
    results = mmlab.report(leaky.branch(gemma, 2, "x", max_tokens=1), explained).results
    assert (results[0].parent.tokens, results[0].parent.token_ids) == ((), ())
    assert (results[1].deciding, results[1].answers[0].token_ids) == ((), ())


# The user's own model.


@pytest.mark.parametrize("name", ["gemma3", "guard4"])
def test_a_loaded_model_is_used_without_a_copy_and_left_as_it_was(checkpoints, name):
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoints[name]).train()
    processor = transformers.AutoProcessor.from_pretrained(checkpoints[name])

    def state():
        tensors = [*model.parameters(), *model.buffers()]
        return (
            [
                (tensor.data_ptr(), tensor.requires_grad, float(tensor.detach().abs().sum()))
                for tensor in tensors
            ],
            [
                (module.training, sorted(vars(module)), len(module._forward_pre_hooks))
                for module in model.modules()
            ],
            model.config.to_dict(),
            model.config.get_text_config()._attn_implementation,
            model.generation_config.to_dict(),
            processor.to_json_string(),
        )

    before, request = state(), user(PHOTO.resize((90, 40)), "Hi")
    with mmlab.load(model, processor) as engine:
        assert engine.model is model
        answer = mmlab.inspect(engine, request, temperature=0, max_tokens=6)
        assert mmlab.explain(engine, request, answer).cause == "none"
    assert state() == before
    with mmlab.load(checkpoints[name], progress=False, device="cpu") as by_name:
        assert by_name.generate(request, temperature=0, max_tokens=6).token_ids == answer.token_ids


def test_an_adapter_is_applied_as_an_object_or_from_its_folder(checkpoints, gemma, tmp_path):
    base = transformers.AutoModelForImageTextToText.from_pretrained(checkpoints["gemma3"])
    processor = transformers.AutoProcessor.from_pretrained(checkpoints["gemma3"])
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(tmp_path)
    plain = gemma.generate(user("Hi"), temperature=0, max_tokens=8).token_ids
    ids = torch.tensor([gemma.prompt_ids(mmlab.read.request.read_request(user("Hi")))])
    expected = tuple(model.generate(input_ids=ids, max_new_tokens=8)[0, ids.shape[1] :].tolist())
    assert expected != plain
    for engine in (mmlab.load(model, processor), mmlab.load(tmp_path, progress=False)):
        answer = engine.generate(user("Hi"), temperature=0, max_tokens=8)
        assert answer.token_ids == expected
        assert "with an adapter" in str(answer.basis)


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path):
    tiny.text_model(tmp_path, "llama")
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace('"llama"', f'"own", {classes}'))
    with pytest.raises(mmlab.MmlabError, match="trust_remote_code"):
        mmlab.load(tmp_path, progress=False)
    with mmlab.load(
        tmp_path, progress=False, trust_remote_code=True, device=torch.device("cpu")
    ) as engine:
        assert type(engine.model).__name__ == "OwnModel"
        assert len(mmlab.inspect(engine, user("Hi"), "abc").tokens) == 3


def test_the_revision_is_the_one_that_is_asked_of_the_hub():
    name = assets.hub_model(assets.SMOL_LM)
    with pytest.raises(mmlab.MmlabError):
        mmlab.load(name, revision="no-such-branch", progress=False)
    with mmlab.load(name, revision="main", progress=False) as engine:
        assert "The revision is main." in engine.basis.assumptions


def test_the_wrong_object_gets_a_message(gemma):
    model, processor = gemma.model, gemma.processor
    for call, message in (
        (lambda: mmlab.load(model), r"mmlab.load\(model, processor\)"),
        (lambda: mmlab.load(processor, model), "not a model that generates"),
        (lambda: mmlab.load(model, processor.image_processor), "is not a processor"),
        (lambda: mmlab.load(model, processor, dtype="float16"), "used as it is"),
        (lambda: mmlab.load("gemma3", device="gpu"), "cannot use the device"),
        (lambda: mmlab.load("gemma3", device="cuda:99"), "no GPU|no cuda:99"),
        (lambda: mmlab.cost((64, 64), model), "cannot stand for a model"),
        (lambda: mmlab.explain(mmlab.replay(), user("Hi"), "Hello"), "mmlab.load"),
    ):
        with pytest.raises(mmlab.MmlabError, match=message):
            call()
    for function in (
        mmlab.sweep,
        mmlab.inspect,
        mmlab.explain,
        mmlab.triage,
        mmlab.classify,
        mmlab.measure,
    ):
        with pytest.raises(mmlab.MmlabError, match="is not an engine"):
            function(model, user("Hi"))


def test_a_processor_or_an_engine_stands_for_the_model_with_its_own_settings(gemma):
    name = assets.hub_model(assets.SMOL_VLM)
    processor = transformers.AutoProcessor.from_pretrained(name)
    assert mmlab.cost(PHOTO, processor) == mmlab.cost(PHOTO, name)
    smaller = copy.deepcopy(processor)
    smaller.image_processor = type(processor.image_processor)(
        **processor.image_processor.to_dict() | {"size": {"longest_edge": 1024}}
    )
    for model, own in ((smaller, smaller), (gemma, gemma.processor)):
        parts = user({"type": "image"}, {"type": "text", "text": "Hi"})
        text = own.apply_chat_template(parts, add_generation_prompt=True, tokenize=False)
        ids = own(images=[PHOTO], text=text, add_special_tokens=False)["input_ids"][0]
        assert list(mmlab.tokens(user(PHOTO, "Hi"), model).reference_ids) == list(ids)
        embeddings = mmlab.cost(PHOTO, model).images[0].embeddings
        assert embeddings == max(map(list(ids).count, ids)) or model is gemma
        assert mmlab.budget(PHOTO, model).outcome == "ok"


def test_a_generations_plot_has_its_tokens_and_its_alternatives_are_in_order(gemma):
    settings = {"temperature": 0, "logprobs": True, "logit_bias": dict.fromkeys(range(40, 66), 50)}
    for length in (20, 200):
        answer = gemma.generate(user("Hi"), **settings, max_tokens=length)
        figure = mmlab.plot(answer)
        assert flaws(figure) == []
        assert answer.pieces[np.argmin(answer.logprobs)] in [
            t.get_text() for t in figure.axes[0].texts
        ]
    assert all(
        list(top.values()) == sorted(top.values(), reverse=True) for top in answer.top_logprobs
    )

"""Finding a model, its built-in files, and the stand-ins for its own."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import mmlab
from mmlab.core.errors import NotCovered
from mmlab.core.messages import Text
from mmlab.core.releases import NEWEST
from mmlab.models import weights
from mmlab.models.family import overflows_in_float16
from mmlab.models.names import LOCAL_MODEL
from mmlab.models.registry import all_families, find_model
from mmlab.models.shape import built_in, shape_of
from mmlab.models.stand_in import stand_in_files
from mmlab.models.template import TemplateRefusal, built_in_template
from mmlab.models.tokenizers import OutlineTokenizer

every_family = pytest.mark.parametrize("family", all_families(), ids=lambda family: family.key)


def stand_in_tokenizer(model, text):
    return json.dumps(stand_in_files(find_model(model), [text])["tokenizer.json"])


@every_family
def test_a_familys_data_is_complete(family, tmp_path):
    assert family.key in NEWEST.families
    assert {family.marker, family.embedding_token, family.turn_token} <= family.atoms.keys()
    for short_name, hub_id in family.short_names.items():
        model = find_model(short_name)
        assert (model.name, model.family.key, model.public_name) == (hub_id, family.key, hub_id)
        (tmp_path / "config.json").write_text(json.dumps(model.config))
        assert find_model(tmp_path).family.key == family.key
        assert hub_id in built_in()


@every_family
def test_the_outline_of_an_image_is_what_a_real_tokenizer_makes_of_it(family):
    model = find_model(family.public_name())
    real = tokenizers.Tokenizer.from_str(stand_in_tokenizer(model.name, ""))
    outline = OutlineTokenizer(model.family)
    for size in [(64, 64), (640, 480), (4000, 3000)]:
        text = model.family.expansion(*size)
        ids = outline.encode(text)
        assert ids == real.encode(text, add_special_tokens=False).ids
        assert (len(ids), outline.decode(ids)) == (model.family.cost(*size)[3], text)


@pytest.mark.parametrize("model", ["qwen2.5-vl", "gemma3"])
@pytest.mark.parametrize("unit", [" ", "\n", "\t", "a", "7", "é", " \n"])
def test_a_long_run_of_one_character_does_not_grow_the_stand_in_tokenizer(model, unit):
    text = f"hello{unit * 20_000}!"
    saved = stand_in_tokenizer(model, text)
    assert len(saved) < 2 * len(stand_in_tokenizer(model, ""))
    if model == "qwen2.5-vl":  # a byte-level tokenizer loses nothing
        tokenizer = tokenizers.Tokenizer.from_str(saved)
        assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize(
    ("name", "public_name"),
    [
        ("acme/gemma-3-12b-contracts", "google/gemma-3-12b-it"),
        ("checkpoints/gemma3-contracts", "google/gemma-3-4b-it"),
        ("google/gemma-3-27b-contracts", "google/gemma-3-27b-it"),
        ("/mnt/acme/Qwen2.5-VL-72B", "Qwen/Qwen2.5-VL-72B-Instruct"),
        ("gemma-3-12b/qwen2.5-vl-contracts", "Qwen/Qwen2.5-VL-7B-Instruct"),
        ("acme/llama-guard-4-contracts", "meta-llama/Llama-Guard-4-12B"),
        ("acme/contracts", LOCAL_MODEL),
        ("contracts", LOCAL_MODEL),
    ],
)
@pytest.mark.parametrize("exists_here", [False, True])
def test_a_folder_is_never_taken_for_a_hub_id(
    name, public_name, exists_here, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    if exists_here and not name.startswith("/"):
        (tmp_path / name).mkdir(parents=True)
        if public_name == LOCAL_MODEL:
            (tmp_path / name / "config.json").write_text('{"model_type": "llama"}')
    assert find_model(name).public_name == public_name


@pytest.mark.parametrize(
    ("model_type", "overflows"),
    [
        ("gemma3", "always"),
        ("gemma3_text", "always"),
        ("gemma3n", "sometimes"),
        ("gemma2", "sometimes"),
        ("gemma4_text", "with images"),
        ("llama4", None),
    ],
)
def test_float16_overflow_follows_the_model_type(model_type, overflows):
    assert overflows_in_float16(model_type) == overflows


def test_sentences_keep_their_templates():
    gemma, qwen, pixtral = (find_model(name).family for name in ("gemma3", "qwen3.5", "pixtral"))
    with pytest.raises(NotCovered) as unknown_size:
        shape_of(find_model("acme/gemma3-contracts"))
    with pytest.raises(TemplateRefusal) as no_user:
        built_in_template(qwen.template).render([{"role": "system", "content": "Hello"}])
    shape = shape_of(find_model("acme/gemma-3-12b-contracts"))
    sentences = [
        *(gemma.title, gemma.config_problem({"sliding_window": None}), qwen.refusal(9000, 1)),
        *(*pixtral.notes(), pixtral.template_caveat(), pixtral.refusal(9000, 1)),
        *(find_model("contracts").uncounted, shape.source, shape.doubt),
        *(unknown_size.value.args[0], no_user.value.args[0]),
    ]
    assert [sentence for sentence in sentences if not isinstance(sentence, Text)] == []


def test_a_checkpoints_tensors_are_counted_from_its_header_and_a_cut_one_is_named(tmp_path):
    path = tmp_path / "model.safetensors"
    dtypes = ("float16", "float32", "int8", "int32", "int64", "uint8", "bool")
    arrays = {dtype: np.zeros((3, 5), dtype) for dtype in dtypes}
    safetensors.numpy.save_file(arrays, path)
    counted = {tensor.name: tensor[2:] for tensor in weights.folder_tensors(tmp_path)}
    assert counted == {name: (array.size, array.nbytes) for name, array in arrays.items()}
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(mmlab.MmlabError, match=r"model\.safetensors.*download it again"):
        weights.folder_tensors(tmp_path)

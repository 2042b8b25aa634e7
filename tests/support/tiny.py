"""The real architectures with tiny random weights, built with no download."""

from itertools import pairwise

import tokenizers
import torch
import transformers

_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
_NARROW = {"hidden_size": 32, "intermediate_size": 32}


def _template(marker, end):
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}"
        "{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{{{ p.text if p.type == 'text' else '{marker}' }}}}{{% endfor %}}{{% endif %}}"
        f"{end}{{% endfor %}}"
    )


def _tokenizer(bos, end, *others, size=0, words=(), **named):
    """Return a byte-level tokenizer. Made-up words fill its vocabulary up to `size`."""
    specials = ["<pad>", bos, end, *others, *named.values()]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    texts = [*specials, *alphabet]
    texts += [
        "Ġ" + str(n).translate(str.maketrans("0123456789", "aeioutnsrl")) for n in range(size)
    ]
    vocabulary = {text: index for index, text in enumerate(texts[: size or None])}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens(specials)
    raw.add_tokens(list(words))
    raw.post_processor = tokenizers.processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, vocabulary[bos])]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw,
        bos_token=bos,
        eos_token=end,
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=named,
    )


def _image_processor(name, **options):
    suffix = "Fast" if transformers.__version__.startswith("4.") else ""
    return getattr(transformers, f"{name}ImageProcessor{suffix}")(**options)


def _save(folder, config, processor):
    torch.manual_seed(0)
    if hasattr(processor, "tokenizer"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Some projections start at zero, which would hide the image, and all norms alike.
            if (parameter.dim() > 1 and not parameter.any()) or "norm" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def teach(model, ids, size=100.0):
    """Make a model follow each of these ids with the next one, whatever came before.

    Its embeddings get this size, beside which the layers add little, although they all run.
    """
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    embeddings.normal_(std=size)
    head.mul_(0.1)
    for direction, (token, following) in enumerate(pairwise(ids)):
        embeddings[token] = 0
        embeddings[token, direction] = size * embeddings.shape[1] ** 0.5
        head[following, direction] = 10


def gemma3_processor(side=56, embeddings=4, size=0):
    """Return the processor, and the config's entries for its token ids."""
    names = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = _tokenizer("<bos>", "<end_of_turn>", "<start_of_turn>", size=size, **names)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in names.items()}
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    template = _template("<start_of_image>", "<end_of_turn>")
    processor = transformers.Gemma3Processor(
        images, tokenizer, template, image_seq_length=embeddings
    )
    return processor, ids | {"mm_tokens_per_image": embeddings}


def gemma3(folder, **text):
    processor, ids = gemma3_processor(size=text.get("vocab_size", 0))
    layers = {"num_hidden_layers": 6, "sliding_window": 24, "tie_word_embeddings": False}
    config = transformers.Gemma3Config(
        text_config=_TEXT | layers | text,
        vision_config=_VISION | _NARROW | {"image_size": 56},
        tie_word_embeddings=False,
        **ids,
    )
    return _save(folder, config, processor)


def guard4_processor(template=None, size=0, words=()):
    marks = "header_start header_end image_start image_end tile_x_separator tile_y_separator image patch"
    others = (f"<|{mark}|>" for mark in marks.split())
    tokenizer = _tokenizer("<|begin_of_text|>", "<|eot|>", *others, size=size, words=words)
    plain = "{{ excluded_category_keys | default([]) | join }}" + _template("<|image|>", "<|eot|>")
    images = _image_processor("Llama4")
    processor = transformers.Llama4Processor(images, tokenizer, chat_template=template or plain)
    return processor, {"image_token_index": tokenizer.convert_tokens_to_ids("<|patch|>")}


def guard4(folder, template=None, words=(), **text):
    """Build a dense model with a null attention_chunk_size, like Llama Guard 4."""
    processor, ids = guard4_processor(template, words=words)
    dense = {"moe_layers": [], "intermediate_size_mlp": 128, "num_local_experts": 1}
    sizes = {"hidden_size": 32, "intermediate_size": 128, "image_size": 336}
    projector = dict.fromkeys(
        ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64
    )
    config = transformers.Llama4Config(
        text_config=_TEXT | dense | {"num_hidden_layers": 4, "attention_chunk_size": None} | text,
        vision_config=_VISION | sizes | projector,
        **ids,
    )
    return _save(folder, config, processor)


def llama4(folder):
    """Build a model with experts, whose chunks and attention scaling change within an answer."""
    experts = {"moe_layers": [1, 3], "num_local_experts": 2}
    return guard4(folder, attention_chunk_size=16, floor_scale=8, **experts)


def gemma4(folder):
    """Build a model whose head size differs by layer, and whose last layers reuse earlier keys."""
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = _tokenizer("<bos>", "<turn|>", "<|video|>", **names)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        _template("<|image|>", "<turn|>"),
    )
    text = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 24,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": False,
    }
    vision = _VISION | _NARROW | {"patch_size": 16, "num_key_value_heads": 2, "head_dim": 16}
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        for name in ("image", "video", "audio")
    }
    config = transformers.Gemma4Config(
        text_config=_TEXT | text, vision_config=vision, tie_word_embeddings=False, **ids
    )
    return _save(folder, config, processor)


def _qwen(folder, stem, text, vision, patch):
    marks = {"image": "image_pad", "video": "video_pad"}
    marks |= {"vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = _tokenizer("<|im_start|>", "<|im_end|>", *(f"<|{m}|>" for m in marks.values()))
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(f"<|{m}|>") for k, m in marks.items()}
    processor_stem = stem.replace("Qwen3_5", "Qwen3VL")
    videos = "Qwen3VLVideoProcessor" if stem.startswith("Qwen3") else "Qwen2VLVideoProcessor"
    size = {"shortest_edge": 4096, "longest_edge": 30_000}
    processor = getattr(transformers, f"{processor_stem}Processor")(
        _image_processor("Qwen2VL", patch_size=patch, size=size),
        tokenizer,
        getattr(transformers, videos)(),
        _template("<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = getattr(transformers, f"{stem}Config")(
        text_config=_TEXT | {"rope_parameters": rope} | text,
        vision_config={"depth": 2, "num_heads": 2, "patch_size": patch} | vision,
        **ids,
    )
    return _save(folder, config, processor)


_QWEN_VISION = _NARROW | {"out_hidden_size": 64}


def qwen2_vl(folder):
    return _qwen(folder, "Qwen2VL", {}, {"embed_dim": 32, "hidden_size": 64}, 14)


def qwen2_5_vl(folder):
    return _qwen(folder, "Qwen2_5_VL", {}, _QWEN_VISION | {"fullatt_block_indexes": [1]}, 14)


def qwen3_vl(folder):
    return _qwen(folder, "Qwen3VL", {}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}, 16)


def qwen3_5(folder):
    """Build a model with linear attention, which keeps a state in place of keys."""
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": rope,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    }
    return _qwen(folder, "Qwen3_5", text, _QWEN_VISION, 16)


def _pixtral(folder, config_class, merge, **options):
    tokenizer = _tokenizer("<s>", "</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = transformers.PixtralProcessor(
        _image_processor("Pixtral", size={"longest_edge": 112}, patch_size=14),
        tokenizer,
        patch_size=14,
        spatial_merge_size=merge,
        chat_template=_template("[IMG]", "</s>"),
    )
    config = config_class(
        text_config=_TEXT | {"model_type": "mistral", "sliding_window": 24 if merge == 1 else None},
        vision_config=_VISION | _NARROW | {"model_type": "pixtral", "image_size": 112},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        vision_feature_layer=-1,
        tie_word_embeddings=False,
        **options,
    )
    return _save(folder, config, processor)


def mistral3(folder):
    return _pixtral(folder, transformers.Mistral3Config, 2)


def pixtral(folder):
    return _pixtral(folder, transformers.LlavaConfig, 1, vision_feature_select_strategy="full")


def smolvlm(folder):
    marks = ("<fake_token_around_image>", "<image>", "<global-img>")
    tokenizer = _tokenizer("<|im_start|>", "<end_of_utterance>", *marks)
    sides = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
    processor = transformers.Idefics3Processor(
        _image_processor("Idefics3", **sides),
        tokenizer,
        image_seq_len=4,
        chat_template=_template("<image>", "<end_of_utterance>"),
    )
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_VISION | _NARROW | {"image_size": 56},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return _save(folder, config, processor)


def text_model(folder, model_type, **options):
    tokenizer = _tokenizer("<s>", "</s>", size=options.get("vocab_size", 0))
    tokenizer.chat_template = _template("", "</s>")
    options = _TEXT | {"tie_word_embeddings": False} | options
    return _save(folder, transformers.AutoConfig.for_model(model_type, **options), tokenizer)


VISION_MODELS = {
    build.__name__: build
    for build in (
        *(gemma3, gemma4, guard4, llama4, mistral3, pixtral, smolvlm),
        *(qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_5),
    )
}
# gemma2 and phi3 stand for the architectures that the engine has no special support for.
TEXT_MODELS = ("llama", "gemma3_text", "qwen2", "qwen3", "gemma2", "phi3")


def checkpoint(folder, name):
    """Build any of the vision and text models by its name."""
    return VISION_MODELS[name](folder) if name in VISION_MODELS else text_model(folder, name)

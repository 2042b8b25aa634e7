"""Draws seeded serve commands from a release's recorded parser.

Any flag that is safe to give a real release may be drawn, whether or not mmlab knows its effect.
"""

import json
import random
import shlex
from collections.abc import Iterator
from typing import Any

from mmlab.core.flags import Spec, listings, long_flag, parsers_for
from mmlab.core.release_facts import names_in
from mmlab.core.releases import Release, find_release
from mmlab.real.passed_flags import is_safe

# By family, the start of a command that runs on each of the GPUs, unless that lacks bfloat16.
MODELS = {
    "gemma3": ["google/gemma-3-4b-it", "google/gemma-3-1b-it"],
    "qwen2": ["Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct"],
    "llama4": ["meta-llama/Llama-Guard-4-12B --max-model-len 8192"],
    "qwen3": ["Qwen/Qwen3-VL-8B-Instruct --max-model-len 32768"],
    "qwen35": ["Qwen/Qwen3.5-9B --max-model-len 32768"],
}
GPUS = ("H100", "H100", "A100 80GB", "L40S", "H200")
NUMBERS = {
    "whole": [0, 1, 1, 2, 2, 3, 4, 8, 16, 32, 64, 100, 256, 1024, 4096, 16384],
    "negative": [-1],
    "fraction": [0.1, 0.25, 0.5, 0.8, 0.9, 0.95, 1.5],
    "suffix": ["4k", "8K"],
    "auto": ["auto"],
}
JSON_VALUES = [0, 1, 3, 512, -1, True, False, None, "auto", [1, 2, 4]]
# For the flags whose values are not in the recorded facts.
OBJECTS = {
    "limit_mm_per_prompt": [
        *({"image": count} for count in (0, 1, 4, -1)),
        {"image": 2, "video": 0},
        {"audio": 1},
        *({"image": {"count": 1, "width": side, "height": 512}} for side in (0, 64, 512)),
        {"image": {"count": 1, "size": 512}},
        {"video": {"count": 1, "num_frames": 8}},
    ],
    "mm_processor_kwargs": [{"max_pixels": 200704}, {"do_pan_and_scan": True}, {"max_patches": 4}],
    "media_io_kwargs": [{"video": {"num_frames": 8}}, {"video": 8}],
    "hf_overrides": [{"max_position_embeddings": 4096}, {"sliding_window": 512}],
    "override_generation_config": [{"temperature": 0.5}, {"top_k": 0}, {"max_new_tokens": 100}],
    "default_chat_template_kwargs": [{"enable_thinking": False}],
    "speculative_config": [
        {"method": "ngram", "num_speculative_tokens": 3},
        {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4},
        {"method": "mtp", "num_speculative_tokens": 1},
    ],
    **{name: [["*"], "abc"] for name in ("allowed_origins", "allowed_methods", "allowed_headers")},
}
WORDS = ["auto", "abc", "vllm", "0", "3", "true"]


def _word(spec: Spec, release: Release, rng: random.Random) -> str:
    names = spec.choices or names_in(
        f"names {spec.name.replace('mm_encoder_attn', 'attention')}", release
    )
    keys = [key for key in names_in(f"keys {spec.name}", release) if key != "*"]
    value: Any
    if names and rng.random() < 0.9:
        value = rng.choice(names)
    elif keys and (spec.name not in OBJECTS or rng.random() < 0.3):
        key = rng.choice(keys)
        value = {key: rng.choice(names_in(f"names {spec.name}.{key}", release) or JSON_VALUES)}
    elif spec.name in OBJECTS:
        value = rng.choice(OBJECTS[spec.name])
    elif "whole" in spec.forms and "json" not in spec.forms:
        value = rng.choice([number for form in spec.forms for number in NUMBERS.get(form, ())])
    else:
        value = rng.choice(WORDS)
    return value if isinstance(value, str) else json.dumps(value)


def _flag(spec: Spec, release: Release, rng: random.Random) -> list[str]:
    """Return the words of one flag, or none if they would not be safe to run."""
    if spec.values == "none":
        words, value = [rng.choice([long_flag(spec.name)] * 2 + list(spec.off[:1]))], True
    else:
        value = [_word(spec, release, rng) for _ in range(rng.randint(1, 2))]
        value = value if spec.values == "many" else value[0]
        words = [long_flag(spec.name), *(value if spec.values == "many" else [value])]
    return words if is_safe(spec.name, value) else []


def random_commands(vllm: str, seed: str, only_listed: bool = False) -> Iterator[tuple[str, str]]:
    """Yield commands with one to four flags, each with a GPU, without end.

    A flag whose effect mmlab does not know withholds the tick, so few commands can get one.
    `only_listed` draws from the flags that mmlab claims to know, which is the harder test.
    """
    rng, (release, _) = random.Random(f"{vllm} {seed}"), find_release(vllm)
    listed = {name.partition(".")[0] for name in listings()}
    specs = sorted(parsers_for(vllm)[0].specs.values())
    specs = [spec for spec in specs if spec.name in listed or not only_listed]
    models = [model for key in MODELS if key in release.families for model in MODELS[key]]
    while True:
        flags = [_flag(spec, release, rng) for spec in rng.sample(specs, rng.randint(1, 4))]
        if words := [word for flag in flags for word in flag]:
            yield f"vllm serve {rng.choice(models)} {shlex.join(words)}", rng.choice(GPUS)

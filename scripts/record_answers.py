"""Records answers with known faults for benchmarks/explain_accuracy.py, without mmlab's faults.

`transformers` writes them with `generate` in bfloat16, and `vllm` with a real CPU server.
"""

import base64
import functools
import io
import json
import sys
from collections.abc import Iterator
from itertools import cycle, islice, product
from typing import Any

import openai
import torch
import transformers
from PIL import Image

import mmlab
from benchmarks import answer_cases as cases
from mmlab.generate.engines.local.image_features import ImageFeatures
from tests.support import assets

GREEDY = {"temperature": 0}
SAMPLED = [
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 40},
]
TEXT_FAULTS = [
    "penalty",
    "bos-missing",
    "bos-doubled",
    "no-template",
    "global-rope",
    "no-stop-token",
]
IMAGE_FAULTS = ["image-dropped", "image-moved", "image-rotated", "image-bgr", "image-resolution"]
PENALTIES = cycle([1.2, 1.1, 1.3, 1.17, 1.05])
ANGLES = cycle([90, 180, 270])
Case = dict[str, Any]


class WideProducts(torch.overrides.TorchFunctionMode):
    """Multiplies bfloat16 in float32 and rounds the result, as a GPU does. A CPU is slow at it."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            return function(args[0].float(), *map(_widened, args[1:])).to(args[0].dtype)
        return function(*args, **(kwargs or {}))


@functools.cache
def _widened(weight: Any) -> Any:
    return None if weight is None else weight.float()


def _planned(prompts: list[tuple[str, str | None]], faults: list[str], each: int) -> Iterator[Case]:
    """Yield every prompt without a fault, and each fault on `each` of them and on one sampled."""
    turn, settings = cycle(prompts), cycle(SAMPLED)
    plan = [(prompt, "none", GREEDY) for prompt in prompts]
    plan += [(prompt, "none", next(settings)) for prompt in prompts * 2]
    for fault in faults:
        plan += [(prompt, fault, GREEDY) for prompt in islice(turn, each)]
        plan.append((next(turn), fault, next(settings)))
    for (question, image), fault, values in plan:
        yield {"question": question, "image": image, "fault": fault, "settings": values}


def _faulty_image(picture: Image.Image, fault: str) -> Image.Image:
    if fault == "image-rotated":
        return picture.rotate(next(ANGLES), expand=True)
    return Image.merge("RGB", picture.split()[::-1]) if fault == "image-bgr" else picture


def _inputs(processor: Any, case: Case) -> Any:
    fault, content, options = case["fault"], case["question"], {}
    if case["image"]:
        content = [{"type": "image"}, {"type": "text", "text": content}]
        content = {"image-dropped": content[1:], "image-moved": content[::-1]}.get(fault, content)
        if fault != "image-dropped":
            options["images"] = [_faulty_image(cases.images()[case["image"]], fault)]
            options["size"] = (
                {"longest_edge": 1024} if fault == "image-resolution" else cases.ONE_TILE
            )
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if fault == "no-template":
        text = "<image>" * bool(case["image"]) + case["question"]
    elif fault == "bos-missing":
        text = text.removeprefix("<|im_start|>")
    elif fault == "bos-doubled":
        text = "<|im_start|>" + text
    return processor(text=text, return_tensors="pt", **options)


def _generate(model: Any, processor: Any, case: Case) -> str:
    values, fault = case["settings"], case["fault"]
    options = {"do_sample": True, "top_k": 0} | values if values["temperature"] else {}
    if fault == "penalty":
        options["repetition_penalty"] = case["penalty"] = next(PENALTIES)
    if fault == "no-stop-token":
        options["eos_token_id"] = 40_000  # a rare word
    rope = next(module for module in model.modules() if hasattr(module, "inv_freq"))
    frequencies = rope.inv_freq
    if fault == "global-rope":
        rope.inv_freq = 1e6 ** -(torch.arange(len(frequencies)) / len(frequencies)) / 8
    inputs = _inputs(processor, case).to(torch.bfloat16 if case["image"] else "cpu")
    with WideProducts():
        ids = model.generate(**inputs, **options, max_new_tokens=cases.MAX_TOKENS)
    rope.inv_freq = frequencies
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def by_transformers() -> Iterator[Case]:
    torch.manual_seed(0)
    text = _planned([(question, None) for question in cases.QUESTIONS], TEXT_FAULTS, 4)
    pairs = list(product(cases.IMAGE_QUESTIONS, cases.images()))
    vision = _planned(pairs, [*IMAGE_FAULTS, "penalty", "no-template"], 3)
    for name, model_class, plan in (
        (cases.TEXT_MODEL, transformers.AutoModelForCausalLM, text),
        (cases.VISION_MODEL, transformers.AutoModelForImageTextToText, vision),
    ):
        model = model_class.from_pretrained(name, dtype=torch.bfloat16)
        processor = transformers.AutoProcessor.from_pretrained(name)
        with ImageFeatures().reused_by(model):
            for case in plan:
                answer = _generate(model, processor, case)
                yield case | {"by": "transformers", "answer": answer}


def _data_url(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def by_vllm() -> Iterator[Case]:
    """Ask one server, whose generation config has a penalty that the sound requests override."""
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
    }
    flags = {
        "dtype": "float32",
        "enforce_eager": True,
        "enable_chunked_prefill": False,
        "max_model_len": 1024,
        "skip_mm_profiling": True,
        "trust_request_chat_template": True,
        "trust_request_mm_kwargs": True,
        "mm_processor_kwargs": {"size": cases.ONE_TILE},
        "override_generation_config": {"repetition_penalty": 1.15},
    }
    parts = (  # vLLM passes the parts only to a template that loops over them in this way
        "{% for message in messages %}{% for part in message['content'] %}"
        "{{ part.text or '<image>' }}{% endfor %}{% endfor %}"
    )
    no_penalty = {"repetition_penalty": 1}
    bodies = {
        "none": no_penalty,
        "penalty": {},
        "no-template": no_penalty | {"chat_template": parts},
        "image-resolution": no_penalty | {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}},
    }
    prompts = list(product(["What is in this picture? Explain."], cases.images()))
    python = assets.cpu_vllm_python()
    with mmlab.serve(cases.VISION_MODEL, python=python, env=environment, **flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key or "none")
        for case in _planned(prompts, list(bodies)[1:], 3):
            image = {"url": _data_url(cases.images()[case["image"]])}
            content = [
                {"type": "image_url", "image_url": image},
                {"type": "text", "text": case["question"]},
            ]
            reply = client.chat.completions.create(
                model=cases.VISION_MODEL,
                messages=[{"role": "user", "content": content}],
                max_tokens=cases.MAX_TOKENS,
                extra_body=bodies[case["fault"]] | case["settings"],
            )
            yield case | {"by": "vllm", "answer": reply.choices[0].message.content}


if __name__ == "__main__":
    with cases.ANSWERS.open("a") as file:
        for row in {"transformers": by_transformers, "vllm": by_vllm}[sys.argv[1]]():
            print(json.dumps(row), file=file, flush=True)

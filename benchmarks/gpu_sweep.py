"""The sweep against one batched `generate` call on a GPU, with random weights in full shapes."""

import PIL.Image
import torch
import transformers

import mmlab
from benchmarks.sweep import TOKENS, plain_generate, sweeps
from benchmarks.timing import seconds
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.loading import Plan, find_hardware
from tests.support import full_size, tiny


def random_model(name: str):
    """Return the model in bfloat16 on the GPU, and its processor."""
    if name == "guard4":
        processor, ids = tiny.guard4_processor(size=202_048)
    else:
        processor, ids = tiny.gemma3_processor(896, 256, size=262_144)
    config = full_size.config(name, **ids)
    if name == "guard4":
        config.text_config.attention_chunk_size = config.text_config.max_position_embeddings
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    return model.eval(), processor


def random_engine(name: str) -> LocalEngine:
    model, processor = random_model(name)
    plan = Plan(name, find_hardware("cuda"), "bfloat16", None, needed_bytes=0)
    return LocalEngine(model, processor, plan)


def weight_read_time(engine: LocalEngine) -> tuple[float, float]:
    """Return the gigabytes that a step must read, and the ms they take at a large copy's speed."""
    model = engine.model
    read = {*model.get_decoder().parameters()} - {model.get_input_embeddings().weight}
    size = sum(weight.nbytes for weight in read | {model.get_output_embeddings().weight})
    source, target = torch.randn(2, 2**28, device="cuda")

    def copy() -> None:
        for _ in range(20):
            target.copy_(source)
        torch.cuda.synchronize()

    return size / 1e9, 1000 * size * seconds(copy, 5) / (40 * source.nbytes)


def compare(engine: LocalEngine) -> None:
    gigabytes, floor = weight_read_time(engine)
    theirs = min(seconds(lambda: plain_generate(engine)) for _ in range(2))  # the first warms it up
    print(
        f"{engine.plan.model}: reading {gigabytes:.1f} GB of weights takes {floor:.2f} ms; "
        f"generate takes {theirs:.2f} s"
    )
    short = sweeps(engine, TOKENS // 3)
    for name, sweep in sweeps(engine).items():
        first, ours = seconds(sweep), seconds(sweep, 5)
        step = 1000 * (ours - seconds(short[name], 5)) / (TOKENS - TOKENS // 3)
        print(
            f"  {name}: {ours:.2f} s, {theirs / ours:.1f}× (the first call {first:.2f} s); "
            f"a step {step:.2f} ms, {step / floor:.2f}× the time to read the weights",
            *sweep().basis.assumptions,
        )


def pages(count: int) -> list[list[dict]]:
    """Return requests about different images, which have 2 to 7 tiles for Guard."""
    sizes = ((336, 672), (672, 672), (1008, 672), (1008, 336))
    gradient = PIL.Image.radial_gradient("L").convert("RGB")
    images = (gradient.rotate(number).resize(sizes[number % 4]) for number in range(count))
    return [[{"role": "user", "content": [image, "Transcribe this page."]}] for image in images]


def generate_pages(engine: LocalEngine, requests: list[list[dict]], tokens: int) -> None:
    """Run `generate` on padded batches of 32, since all the images at once do not fit."""
    processor, model = engine.processor, engine.model
    for start in range(0, len(requests), 32):
        contents = [request[0]["content"] for request in requests[start : start + 32]]
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
            for _, text in contents
        ]
        inputs = processor(
            images=[[image] for image, _ in contents],
            text=processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False),
            add_special_tokens=False,
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(model.device, model.dtype)
        model.generate(**inputs, do_sample=False, max_new_tokens=tokens, eos_token_id=None).cpu()


def compare_pages(engine: LocalEngine, count: int, tokens: int = TOKENS) -> None:
    requests = pages(count)
    prompts = {str(number): request for number, request in enumerate(requests)}
    greedy = {"greedy": {"temperature": 0, "ignore_eos": True, "max_tokens": tokens}}

    def sweep() -> None:
        runs = mmlab.sweep(engine, prompts=prompts, settings=greedy, seeds=1, baseline=False)
        assert not runs.error, runs.error

    generate_pages(engine, requests[:2], 2)
    theirs, ours = seconds(lambda: generate_pages(engine, requests, tokens)), seconds(sweep)
    print(f"  {count} different images: {ours:.2f} s, {theirs / ours:.1f}× generate's speed")


def main() -> None:
    if not torch.cuda.is_available():
        print("No GPU, so these figures are missing.")
        return
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    for name in ("gemma3-4b", "guard4"):
        with random_engine(name) as engine:
            compare(engine)
            for count in (32, 320):
                compare_pages(engine, count)

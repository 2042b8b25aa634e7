"""32 rows of 96 tokens as one sweep, against one batched `generate` call, on the CPU.

The model is tiny and has Gemma's vocabulary, so that sampling is nearly all the work.
"""

import tempfile

import torch

import mmlab
from benchmarks.timing import seconds
from tests.support import tiny

MESSAGES = [{"role": "user", "content": "Write a long story about rain."}]
ADVICE = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
TOKENS = 96
SPREADS = {"peaked": 0.6, "flat": 0.02}  # of the weights, and so of the logits


def plain_generate(engine) -> None:
    """Run transformers' `generate`, which takes one setting for all its rows."""
    ids = torch.tensor([engine.prompt_ids(mmlab.read.request.read_request(MESSAGES))] * 32)
    ids = ids.to(engine.model.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": TOKENS, **ADVICE}
    engine.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options).cpu()


def sweeps(engine, tokens: int = TOKENS) -> dict:
    """Return the default sweep, and a sweep of the same rows as `plain_generate`."""
    return {
        "8 settings × 4 seeds": lambda: mmlab.sweep(engine, MESSAGES, max_tokens=tokens),
        "generate's setting × 32 seeds": lambda: mmlab.sweep(
            engine, MESSAGES, {"advice": ADVICE}, seeds=32, max_tokens=tokens
        ),
    }


def compare(shape: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tiny.text_model(folder, "gemma3_text", vocab_size=262_144, initializer_range=SPREADS[shape])
        engine = mmlab.load(folder, device="cpu", progress=False)
        engine.generate(MESSAGES, max_tokens=4)
        theirs = seconds(lambda: plain_generate(engine))
        print(f"{shape}: generate takes {1000 * theirs / TOKENS:.0f} ms per step")
        for name, sweep in sweeps(engine).items():
            ours = seconds(sweep, 3)
            print(f"  {name}: {1000 * ours / TOKENS:.0f} ms, {theirs / ours:.1f}×")


def main() -> None:
    for shape in SPREADS:
        compare(shape)

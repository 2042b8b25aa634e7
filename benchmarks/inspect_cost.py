"""`inspect` of a given answer against one plain forward pass, and `explain`'s image encodings."""

import torch

import mmlab
from benchmarks.answer_cases import ONE_TILE, TEXT_MODEL, VISION_MODEL
from benchmarks.timing import seconds
from mmlab.generate.engines.local.encoding import with_answer
from mmlab.generate.engines.local.image_features import fingerprint

LINE = "Bread 1.90, apples 2.40, cheese 3.25 and milk 1.10. "
SETTINGS = {"greedy": {"temperature": 0}, "penalty": {"temperature": 0, "repetition_penalty": 1.2}}
SETTINGS["top_p"] = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def compare(engine, request, text: str) -> None:
    first = mmlab.inspect(engine, request, text)
    inputs = engine.to_device(with_answer(engine.encoder.encode(first.request), first.token_ids))
    with torch.inference_mode():
        plain = seconds(lambda: engine.model(**inputs, use_cache=False).logits.cpu(), 3)
    print(f"{engine.basis.model}, {len(first.tokens)} tokens: a forward pass takes {plain:.2f} s")
    for name, settings in SETTINGS.items():
        ours = seconds(lambda values=settings: mmlab.inspect(engine, request, text, **values))
        print(f"  inspect, {name}: {ours / plain:.2f} passes")


def main() -> None:
    with mmlab.load(TEXT_MODEL, progress=False) as engine:
        compare(engine, [{"role": "user", "content": "List the prices."}], LINE * 8)
    messages = [{"role": "user", "content": [mmlab.sample("receipt.png"), "Read it."]}]
    request = {"messages": messages, "mm_processor_kwargs": {"size": ONE_TILE}}
    with mmlab.load(VISION_MODEL, progress=False) as engine:
        compare(engine, request, LINE * 8)
        text, encoded = engine.generate(request, temperature=0, max_tokens=32).text, []
        engine.model.model.vision_model.register_forward_pre_hook(
            lambda _, args, kwargs: encoded.append(fingerprint(kwargs)), with_kwargs=True
        )
        taken = seconds(lambda: mmlab.explain(engine, request, text, temperature=0))
        print(f"explain: {taken:.0f} s, {len(encoded)} encodings of {len(set(encoded))} images")

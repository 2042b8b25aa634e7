"""A sweep over different prompts on the CPU, against padded `generate` and a CPU vLLM server.

All three answer the same prompts greedily with SmolLM2-135M in float32. The server gets all its
requests at once, and has its prefix cache. VLLM=0 leaves it out.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import openai
import psutil
import torch

import mmlab
from tests.support import assets
from tests.upstream.test_vllm_server import CPU, FLAGS

QUESTIONS = (
    "What is {}? Answer in one sentence.",
    "Give a title for a story about {}.",
    "Write a short note to a friend about {}.",
    "Is {} dangerous? Say yes or no.",
    "Translate into French: I like {}.",
    "Name one fact about {}.",
    "Explain {} to a child.",
    "Which colour goes best with {}?",
)
TOPICS = (
    *("rain", "a volcano", "chess", "the Moon", "bread", "a violin", "the sea", "a bicycle"),
    *("coffee", "a glacier", "football", "the Sun", "cheese", "a piano", "the desert", "a train"),
    *("snow", "an earthquake", "tennis", "Mars", "honey", "a drum", "the jungle", "a ship"),
    *("tea", "a tornado", "sailing", "Venus", "rice", "a flute", "the Arctic", "a rocket"),
    *("fog", "a flood", "skiing", "Saturn", "salt", "a guitar", "the prairie", "a tram"),
)
CASES = (  # the number of prompts, and the settings
    (32, {"max_tokens": 48, "ignore_eos": True}),
    (320, {"max_tokens": 16, "ignore_eos": True}),
    (32, {"max_tokens": 128, "ignore_eos": False}),
    (320, {"max_tokens": 128, "ignore_eos": False}),
)


def conversations(count: int) -> list[list[dict]]:
    texts = [question.format(topic) for topic, question in product(TOPICS, QUESTIONS)]
    return [[{"role": "user", "content": text}] for text in texts[:count]]


def by_sweep(engine, chats, settings) -> list[tuple[int, ...]]:
    prompts = {str(number): chat for number, chat in enumerate(chats)}
    greedy = {"greedy": {"temperature": 0, **settings}}
    runs = mmlab.sweep(engine, prompts=prompts, settings=greedy, seeds=1, baseline=False)
    assert not runs.error, runs.error
    return [run.generation.token_ids for run in runs.of("greedy")]


def by_generate(engine, chats, settings) -> list[tuple[int, ...]]:
    tokenizer, stop = engine.processor, engine.processor.eos_token_id
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None if settings["ignore_eos"] else stop}
    output = engine.model.generate(**inputs, max_new_tokens=settings["max_tokens"], **options)
    answers = output[:, inputs["input_ids"].shape[1] :].tolist()
    if not settings["ignore_eos"]:
        answers = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in answers]
    return list(map(tuple, answers))


def by_vllm(server, chats, settings) -> list[tuple[int, ...]]:
    """Ask without streaming or logprobs, which is the server's fastest way."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key)
    options = {"temperature": 0, "return_token_ids": True, **settings}

    def ask(chat) -> tuple[int, ...]:
        reply = client.chat.completions.create(
            model=server.model, messages=chat, extra_body=options
        )
        return tuple(reply.choices[0].token_ids)

    with ThreadPoolExecutor(len(chats)) as threads:
        return list(threads.map(ask, chats))


def sweep_on_server(server, chats, settings) -> list[tuple[int, ...]]:
    with mmlab.connect(server.url, api_key=server.api_key, concurrency=len(chats)) as engine:
        return by_sweep(engine, chats, settings)


def cpu_seconds() -> float:
    """Return the CPU time of this process and the server, which other load distorts far less."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def compare(ways: dict, count: int, settings: dict) -> None:
    ours = None
    for name, (answer_all, engine) in ways.items():
        started, cpu_before = time.perf_counter(), cpu_seconds()
        answers = answer_all(engine, conversations(count), settings)
        wall, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
        if ours is None:
            ours, our_wall, our_cpu, lengths = answers, wall, cpu, list(map(len, answers))
            print(
                f"{count} prompts, answers of {min(lengths)} to {max(lengths)} tokens "
                f"(mean {sum(lengths) / count:.0f})"
            )
        same = sum(a == b for a, b in zip(ours, answers, strict=True))
        print(
            f"  {name}: {wall:.1f} s ({wall / our_wall:.2f}× the sweep's), "
            f"{cpu:.1f} CPU s ({cpu / our_cpu:.2f}×); {same} answers equal the sweep's",
            flush=True,
        )


def main() -> None:
    model, threads = assets.hub_model(assets.SMOL_LM), torch.get_num_threads()
    print(f"{threads} threads")
    with ExitStack() as stack:
        engine = stack.enter_context(mmlab.load(model, device="cpu", progress=False))
        ways = {"sweep": (by_sweep, engine), "padded generate": (by_generate, engine)}
        if os.environ.get("VLLM") != "0":
            env = CPU | {"OMP_NUM_THREADS": str(threads), "VLLM_CPU_KVCACHE_SPACE": "2"}
            options = {"python": assets.cpu_vllm_python(), "env": env, "max_model_len": 2048}
            server = stack.enter_context(mmlab.serve(model, **options, **FLAGS))
            ways |= {"vLLM": (by_vllm, server), "a sweep on vLLM": (sweep_on_server, server)}
        for answer_all, target in ways.values():
            answer_all(target, conversations(320)[-2:], {"max_tokens": 3, "ignore_eos": True})
        for count, settings in CASES:
            compare(ways, count, settings)

"""Runs the step that CUDA captures on a CPU, and compares it with the eager step.

The kernels run in Triton's interpreter, so TRITON_INTERPRET=1 must be set before Python starts.
Only the recording is replaced: a replay runs the step again, and must do what the first run did.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import PIL.Image
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmlab
from mmlab.generate.engines.local import cache, graph, kernels
from mmlab.generate.engines.settings import Settings
from mmlab.read.request import read_request
from tests.support import tiny

_WAITS_FOR_THE_DEVICE = ("_local_scalar_dense", "nonzero")


class Trace(TorchDispatchMode):
    """Notes what a graph would fix: each operation with its shapes and its plain arguments."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in _WAITS_FOR_THE_DEVICE, operation
        values = tree_leaves((args, kwargs))
        plain = [value for value in values if isinstance(value, (int, float))]
        shapes = [value.shape for value in values if torch.is_tensor(value)]
        self.operations.append((operation, shapes, plain))
        return operation(*args, **(kwargs or {}))


def recorder(model, captures):
    attend = kernels.attend

    def traced(step):
        addresses = []

        def noting_attend(places, layer, *arguments):
            addresses.extend(
                tensor.data_ptr() for tensor in (*places, layer.prompts, layer.answers)
            )
            return attend(places, layer, *arguments)

        with patch.object(kernels, "attend", noting_attend), Trace() as trace:
            logits = step()
        return logits, (trace.operations, addresses)

    def record(step, device):
        logits, captured = traced(step)
        captures.append(len(logits))

        def replay():
            with graph._fused_kernels(model, kernels):
                new_logits, replayed = traced(step)
            assert replayed == captured
            logits.copy_(new_logits)

        return replay, logits

    return record


def compare(folder, name):
    photo = PIL.Image.radial_gradient("L").convert("RGB").resize((90, 60))
    contents = [
        "Hi",
        "Write a poem on rain.",
        [photo, "What?"] if name in tiny.VISION_MODELS else "A",
    ]
    short, long, last = (read_request([{"role": "user", "content": part}]) for part in contents)
    rows = [(short, 0, 3), (long, 0, 7), (long, 1, 4), (last, 0, 5)]
    jobs = [
        (request, Settings(temperature=temperature, max_tokens=length, logprobs=True))
        for request, temperature, length in rows
    ]
    if name == "gemma3_text":  # a window that both prompts and answers pass
        types = ["sliding_attention", "full_attention"]
        tiny.text_model(folder, name, sliding_window=5, layer_types=types)
    else:
        tiny.checkpoint(folder, name)
    with mmlab.load(folder, device="cpu", dtype="float32", progress=False) as engine:
        engine.max_batch, captures = 3, []
        expected = dict(engine.run(jobs))
        engine._decoder.can_capture = True
        with patch.object(graph, "_record", recorder(engine.model, captures)):
            answers = dict(engine.run(jobs))
            before = len(captures)
            answers[0] = engine.run_one(*jobs[0])
        assert 2 <= before == len(captures), "it captures as the cache grows, and keeps the graph"
        for index, answer in answers.items():
            assert answer.basis == expected[index].basis, answer.basis.assumptions
            assert answer.token_ids == expected[index].token_ids
            assert answer.logprobs == pytest.approx(expected[index].logprobs, abs=1e-3)


if __name__ == "__main__":
    graph._MIN_WIDTH, cache._FIRST_ANSWER_TOKENS = 4, 4  # the interpreter is slow
    cache._MAX_INLINE_PROMPT = 0  # as on a GPU
    for name in sys.argv[2:]:
        compare(Path(sys.argv[1]) / name, name)

"""What fits a smaller card: `load`, an image, a sweep and a classification under its memory.

It needs an 80 GB GPU, bitsandbytes, and 55 GB in the temporary folder. The weights are random.
"""

import gc
import tempfile
from dataclasses import replace
from unittest.mock import patch

import PIL.Image
import torch

import mmlab
from benchmarks.gpu_sweep import random_model
from mmlab.generate.engines.local import loading

# The bytes that torch can have of each card, after CUDA's own 0.5 GB, and whether it has bfloat16.
CARDS = {"T4": (15.3e9, False), "L4": (23.1e9, True), "A100": (41.9e9, True)}
MODELS = ("gemma3-4b", "guard4", "gemma3-12b", "gemma3-27b")


def use(folder: str) -> str:
    photo = PIL.Image.radial_gradient("L").convert("RGB").resize((1344, 1344))  # 16 tiles for Guard
    request = [{"role": "user", "content": [photo, "What is in this picture? " * 8]}]
    with mmlab.load(folder, progress=False) as engine:
        runs = mmlab.sweep(engine, request, max_tokens=96)
        assert not runs.error and all(run.generation.finite for run in runs.runs), runs.error
        mmlab.classify(engine, request)
        form = " ".join(filter(None, (engine.plan.quantization, engine.plan.dtype)))
        peak = torch.cuda.max_memory_allocated() / 1e9
        return " ".join((f"{form}, peak {peak:.1f} GB", *runs.basis.assumptions))


def on_card(folder: str, card: str) -> str:
    size, has_bfloat16 = CARDS[card]
    real = loading.find_hardware

    def pretend(device: str):
        return replace(real(device), name=card, has_bfloat16=has_bfloat16)

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        with patch.object(loading, "find_hardware", pretend):
            return use(folder)
    except mmlab.MmlabError as error:
        return str(error)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def main(models: tuple[str, ...] = MODELS) -> None:
    if not torch.cuda.is_available():
        print("No GPU, so these figures are missing.")
        return
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            model, processor = random_model(name)
            model.save_pretrained(folder, max_shard_size="5GB")
            processor.save_pretrained(folder)
            del model
            for card in CARDS:
                print(f"{name} on {card}: {on_card(folder, card)}", flush=True)

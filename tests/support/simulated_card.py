"""Makes a kernel without a GPU look to mmlab as if it had one of Colab's cards.

It replaces three things, and nothing of mmlab's own planning, loading or decoding:

- `torch.cuda` describes the card, but only to mmlab and the notebook. Other libraries see the CPU.
- A model's weights come from a tiny checkpoint, and go to the CPU in the dtype and quantization
  that mmlab asks for. The card's memory is charged what the full-size model would take.
- vLLM is not installed. `mmlab.serve` gets a Python that was prepared for it.

Two shortcuts save time and change no result: a processor is loaded once, and 16-bit products are
added up in float32 and then rounded, as on a GPU.

This file runs in the notebook's environment, so it imports nothing from the tests.
"""

import json
import logging
import sys
import weakref
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from IPython import get_ipython
from matplotlib.figure import Figure
from matplotlib.text import Text


class Card(NamedTuple):
    name: str
    gib: float  # as CUDA reports it
    capability: tuple[int, int]


CARDS = {
    "T4": Card("Tesla T4", 14.56, (7, 5)),
    "L4": Card("NVIDIA L4", 22.03, (8, 9)),
    "A100": Card("NVIDIA A100-SXM4-40GB", 39.49, (8, 0)),
}
CONTEXT_BYTES = 400 * 2**20  # what CUDA itself takes


def why_quadratic(card, query, key, value, attn_mask=None, enable_gqa=False, **_):
    """Return why torch 2.11 would give this call of SDPA to its math kernel, or else None.

    The conditions are those of its two fused kernels, in ATen's cuda/sdp_utils.cpp.
    """
    tensors, is_ampere = (query, key, value), card.capability >= (8, 0)
    if any(tensor.dim() != 4 or tensor.stride(-1) != 1 for tensor in tensors):
        return "the tensors are not 4-dimensional with a contiguous last dimension"
    if len({(tensor.dtype, len(tensor)) for tensor in tensors}) > 1:
        return "the tensors differ in dtype or batch size"
    is_grouped = query.shape[1] != key.shape[1]
    has_flash = is_ampere and query.dtype != torch.float32 and query.shape[3] <= 256
    if has_flash and attn_mask is None and (enable_gqa or not is_grouped):
        return None
    if is_grouped:
        return "the memory-efficient kernel takes no grouped keys"
    if query.dtype == torch.bfloat16 and not is_ampere:
        return "the memory-efficient kernel has no bfloat16 on this card"
    if query.shape[3] % 8 or value.shape[3] % 8:
        return "the head size is not a multiple of 8"
    if attn_mask is not None and attn_mask.stride(-1) != 1:
        return "the mask's last dimension is not contiguous"
    return None


def _words_in(figure, printer, _):
    """Give a figure's text as its plain form, so that a test can read its title."""
    printer.text(" ".join(" ".join(text.get_text().split()) for text in figure.findobj(Text)))


def _in_float32(product):
    """Return a function like `product` that is fast on a CPU without 16-bit arithmetic."""

    def function(values, weight, bias=None, *args):
        if values.dtype != weight.dtype:  # torch refuses that
            return product(values, weight, bias, *args)
        bias = None if bias is None else bias.float()
        return product(values.float(), weight.float(), bias, *args).to(values.dtype)

    return function


class Simulation:
    """A kernel's card. What happens on it is written to events.jsonl in the notebook's folder."""

    def __init__(self):
        self.card = None
        self._has_replaced_downloads = False
        for name in ("linear", "conv2d"):
            setattr(torch.nn.functional, name, _in_float32(getattr(torch.nn.functional, name)))
        self._loaded = weakref.WeakKeyDictionary()  # each model's bytes at its full size
        self._noted = set()
        # On some CPUs, importing bitsandbytes warns that their own 4-bit kernel is missing.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        self._describe_card()
        self._watch_attention()
        get_ipython().display_formatter.formatters["text/plain"].for_type(Figure, _words_in)

    def note(self, kind, **values):
        with Path("events.jsonl").open("a") as file:
            print(json.dumps({"kind": kind, **values}), file=file)

    def note_once(self, kind, **values):
        if (key := repr((kind, values))) not in self._noted:
            self._noted.add(key)
            self.note(kind, **values)

    def restart(self, card):
        """Begin another notebook with an empty card, as a new runtime would."""
        self.card = CARDS[card]
        self._loaded.clear()
        self._noted.clear()

    def _allocated(self):
        return sum(self._loaded.values())

    def _memory_info(self):
        total = int(self.card.gib * 2**30)
        return total - CONTEXT_BYTES - self._allocated(), total

    def _describe_card(self):
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda: self.card.name,
            "get_device_capability": lambda: self.card.capability,
            "get_per_process_memory_fraction": lambda: 1.0,
            "mem_get_info": self._memory_info,
            "memory_allocated": self._allocated,
            "memory_reserved": self._allocated,
            "max_memory_allocated": self._allocated,
            "reset_peak_memory_stats": lambda: None,
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, self._for_mmlab(answer, getattr(torch.cuda, name)))

    def _for_mmlab(self, answer, original):
        def function(*args, **options):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.partition(".")[0] not in ("mmlab", "__main__"):
                return original(*args, **options)
            self.note_once("asked")
            return answer()

        return function

    def _watch_attention(self):
        original = torch.nn.functional.scaled_dot_product_attention

        def attention(query, *args, **options):
            why = why_quadratic(self.card, query, *args, **options)
            self.note_once("attention", dtype=str(query.dtype), quadratic=why)
            return original(query, *args, **options)

        torch.nn.functional.scaled_dot_product_attention = attention

    def replace_downloads(self, checkpoints, vllm_python):
        """Give mmlab the tiny checkpoints, by the real models' names, and this Python for vLLM."""
        import transformers

        from mmlab.generate.engines import served

        if self._has_replaced_downloads:
            return
        self._has_replaced_downloads = True
        auto_class, processors = (
            transformers.AutoModelForImageTextToText,
            transformers.AutoProcessor,
        )
        from_pretrained = auto_class.from_pretrained
        processors.from_pretrained = cache(processors.from_pretrained)

        def load_tiny(name, config, device_map, **options):
            assert device_map == "auto"
            small = transformers.AutoConfig.from_pretrained(checkpoints[name])
            if hasattr(config.text_config, "attention_chunk_size"):  # mmlab fills this in
                small.text_config.attention_chunk_size = config.text_config.attention_chunk_size
            model = from_pretrained(checkpoints[name], config=small, device_map="cpu", **options)
            for layer in model.modules():
                if hasattr(layer, "support_avx512bf16_for_cpu"):
                    # That kernel repacks the weights and computes in bfloat16. No card does so.
                    layer.support_avx512bf16_for_cpu = False
            self._note_model(name, model, config)
            return model

        def install(version, *_):
            self.note("install", vllm=version)
            return Path(vllm_python)

        auto_class.from_pretrained, served.full_install = load_tiny, install

    def _note_model(self, name, model, full_config):
        from mmlab.generate.engines.local.loading import model_size

        four_bit = {
            path: layer
            for path, layer in model.named_modules()
            if type(layer).__name__ == "Linear4bit" and layer.weight.dtype == torch.uint8
        }
        dtypes = {layer.compute_dtype for layer in four_bit.values()}
        dtypes |= {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        names = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)
        self.note("weights", model=name, dtypes=names, four_bit=list(four_bit))
        size = model_size(name, full_config).bytes_needed(names[0], "4bit" if four_bit else None)
        self._loaded[model] = size

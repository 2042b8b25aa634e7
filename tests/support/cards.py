"""Runs notebooks on simulated cards: the files that they need, and one kernel for all of them."""

import copy
import json
import os
import shlex
import shutil
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import nbformat
import torch
import transformers

from mmlab.models.registry import find_model
from mmlab.models.stand_in import write_folder
from mmlab.real.session import HARNESS
from scripts.notebooks import MODELS, number_of
from tests.support import assets, full_size, scheduler_server, simulated_card, tiny
from tests.support.colab import in_kernel_of

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
GEMMA_SAYS, GUARD_SAYS = "A red house in Paris.", "unsafe\nS6"
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "tie_word_embeddings": False,
}
_VISION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def fake_nvidia_smi(folder, names):
    _script(folder / "nvidia-smi", "\n".join(f"echo {shlex.quote(name)}" for name in names))


def _publish(hub, name, config, processor_folder):
    """Put a model's full-size config and its real processor into a hub cache, without weights."""
    repository, commit = hub / f"models--{name.replace('/', '--')}", "0" * 40
    folder = shutil.copytree(processor_folder, repository / "snapshots" / commit)
    config.save_pretrained(folder)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return folder


def _shrink(folder, config, text, vision, ids, size):
    """Save the architecture with few and narrow layers, taught to give one answer."""
    values = copy.deepcopy(config.to_dict()) | {"tie_word_embeddings": False}
    values["text_config"] |= _TEXT | text
    values["vision_config"] |= _VISION | vision
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(type(config).from_dict(values))
    tiny.teach(model, ids, size)
    model.generation_config.eos_token_id = ids[-1]
    model.save_pretrained(folder)
    return str(folder)


def _gemma(hub, folder, tokenizer):
    config = full_size.config("gemma3-4b")
    _publish(hub, GEMMA, config, assets.gemma_folder())
    ids = tokenizer.encode(f"\n{GEMMA_SAYS}<end_of_turn>", add_special_tokens=False)
    text = {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"intermediate_size": 32, "patch_size": 56}
    return _shrink(folder, config, text, vision, ids, size=2e4)  # it overflows in float16 too


def _guard(hub, folder, tokenizer):
    config = full_size.config("guard4")
    published = _publish(hub, GUARD, config, assets.llama_folder())
    (published / "chat_template.jinja").write_text(find_model(GUARD).family.template)
    ids = tokenizer.encode(f"\n\n{GUARD_SAYS}<|eot|>", add_special_tokens=False)
    text = {"intermediate_size_mlp": 64, "no_rope_layers": [1, 1], "layer_types": None}
    widths = ("vision_output_dim", "projector_input_dim", "projector_output_dim")
    vision = {"intermediate_size": 128, **dict.fromkeys(widths, 32)}
    return _shrink(folder, config, text, vision, ids, size=100)


def _vllm_python(folder):
    """Return a stand-in for vLLM 0.9.2's Python, which serves Guard on its real scheduler."""
    release = assets.real_vllm("0.9.2")
    write_folder(find_model(GUARD), [], folder / "served")
    variables = [f"PYTHONPATH={HARNESS}:{':'.join(map(str, release.path))}"]
    variables += [f"VLLM_CACHE_ROOT={folder}", "PYTHONDONTWRITEBYTECODE="]
    command = ["env", *variables, release.python, scheduler_server.SCRIPT]
    command += [f"--model={folder / 'served'}", f"--served-model-name={GUARD}"]
    command += ["--enforce-eager", "--disable-mm-preprocessor-cache"]
    # The arguments are: -c CODE serve MODEL FLAGS...
    return _script(folder / "python", f'shift 4\nexec {shlex.join(map(str, command))} "$@"')


class Downloads(NamedTuple):
    """What stands in for the hub and for vLLM's wheel."""

    hub: Path
    checkpoints: dict[str, str]
    vllm_python: str


def prepare_downloads(folder, processors):
    hub = folder / "hub"
    checkpoints = {
        GEMMA: _gemma(hub, folder / "gemma", processors["gemma3"].tokenizer),
        GUARD: _guard(hub, folder / "guard", processors["llama4"].tokenizer),
    }
    return Downloads(hub, checkpoints, str(_vllm_python(folder)))


class Run(NamedTuple):
    notebook: nbformat.NotebookNode
    events: list[dict]

    def of(self, kind):
        return [event for event in self.events if event["kind"] == kind]


def _cells(card, path, folder, downloads):
    """Return a notebook's own cells, with those that give it a fresh runtime and the downloads."""
    title, set_up, *rest = nbformat.read(path, as_version=4).cells
    restart = f"%reset -f\n%cd -q {folder}\nget_ipython().simulation.restart({card!r})"
    cells = [nbformat.v4.new_code_cell(restart), title, set_up]
    if number_of(path) in MODELS:
        # After the set-up cell, which may install what transformers looks for on being imported.
        arguments = f"{downloads.checkpoints!r}, {downloads.vllm_python!r}"
        replace = f"get_ipython().simulation.replace_downloads({arguments})"
        cells.append(nbformat.v4.new_code_cell(replace))
    return cells + rest


def run_on_cards(pairs, bin_, downloads, folder, monkeypatch):
    """Run each (card, notebook) in an empty folder. Return the runs by (card, number).

    They share one kernel, since its imports take as long as a notebook.
    """
    parts, folders = {}, {}
    for card, path in pairs:
        key = card, number_of(path)
        folders[key] = folder / card / path.stem
        folders[key].mkdir(parents=True)
        (folders[key] / "events.jsonl").touch()
        fake_nvidia_smi(folder / card, [simulated_card.CARDS[card].name])
        parts[key] = _cells(card, path, folders[key], downloads)
    start = (
        f"import runpy\nmodule = runpy.run_path({simulated_card.__file__!r})\n"
        "get_ipython().simulation = module['Simulation']()"
    )
    cells = [nbformat.v4.new_code_cell(start), *chain(*parts.values())]
    for index, cell in enumerate(cells):
        cell.id = str(index)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "all.ipynb")
    env = {"HF_HUB_CACHE": str(downloads.hub), "HF_HUB_OFFLINE": "1"}
    env["PATH"] = f"..{os.pathsep}{os.environ['PATH']}"  # the card's nvidia-smi
    executed = in_kernel_of(bin_, folder / "all.ipynb", folder, monkeypatch, **env).cells
    runs = {}
    for key, part in parts.items():
        notebook = nbformat.v4.new_notebook(cells=[executed[int(cell.id)] for cell in part])
        lines = (folders[key] / "events.jsonl").read_text().splitlines()
        runs[key] = Run(notebook, list(map(json.loads, lines)))
    return runs

"""The codes, numbers and keys of `--json` for the sample cases, without any sentence.

tests/formats/answers-2.json is what the release 3b7827d gave. It is never written again.
"""

import contextlib
import io
import json

import mmlab
from mmlab.cli import main

_WORDS_TO_KEEP = {"code", "severity", "status", "outcome", "how", "model", "vllm", "gpu"}
_GUARD = "vllm serve meta-llama/Llama-Guard-4-12B"


def commands():
    """By name, the words of each command line."""
    cases = sorted(mmlab.sample("guard4-square-image.json").parent.glob("*.json"))
    house = mmlab.sample("house.png")
    lines = {f"diagnose {case.stem}": ["diagnose", case] for case in cases}
    for name in ("gemma3-newline-control", "gemma3-newline-merge"):  # these follow the newest
        lines[f"diagnose {name}"] += ["--vllm", "0.35.0"]
    for model in ("gemma3", "gemma4", "guard4", "qwen2.5-vl", "qwen3-vl", "smolvlm", "pixtral"):
        lines[f"cost {model}"] = ["cost", model, "640x480", "4032x3024", "9000x40"]
    lines["cost video"] = ["cost", "qwen3-vl", "1280x720x900@30"]
    for vllm in ("0.9.2", "0.35.0"):
        settings = ["--vllm", vllm, "--gpu", "A100 40GB"]
        lines[f"scan {vllm}"] = [
            "scan",
            house,
            "--serve",
            f"{_GUARD} --max-model-len 8192",
            *settings,
        ]
        for flags in ("--max-model-len 8192", "--max-model-len 8192 -tp 2", "--dtype float32"):
            serve = f"{_GUARD} {flags}"
            if vllm == "0.35.0":  # the released answers wrongly assumed that it is off by default
                serve += " --no-enable-extensible-kv-cache"
            lines[f"memory {vllm} {flags}"] = ["memory", "--serve", serve, *settings]
    return lines


def _without_sentences(value, key=""):
    if isinstance(value, dict):
        return {name: _without_sentences(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_sentences(item, key) for item in value if not isinstance(item, str)]
    return "text" if isinstance(value, str) and key not in _WORDS_TO_KEEP else value


def answer_to(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*map(str, words), "--json"])
    return {"exit status": status, "json": _without_sentences(json.loads(printed.getvalue()))}

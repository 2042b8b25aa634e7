"""The last part of a report's no-GPU script: runs each case and prints its result."""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from api_server import prepare, run_deployment


def _symptom(result: dict[str, Any], case: dict[str, Any], code: str) -> str | None:
    """Return the fault that a run shows, or None."""
    if "could_not_run" in result:
        sys.exit(f"Could not run: {result['could_not_run']}")
    if error := result.get("start_error") or result.get("error"):
        return str(error)
    if result["outcome"] == "hang":
        lengths = [length for _, length in result["ranges"]]
        return f"never scheduled (placeholder lengths {lengths}, encoder budget {result['budget']})"
    if result["local_attention"] is False:
        return "no layer is local"
    if code == "float16-overflow" and result["dtype"] == "float16":
        return "the dtype is float16, in which this model overflows"
    ids = result["ids"]
    if code.startswith("bos-") and (ids[0] != case["bos"] or ids[1:2] == ids[:1]):
        return f"the prompt begins with {ids[:4]}; the BOS is {case['bos']}"
    if code == "token-drift":
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(case["deployment"]["model"])
        if tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids:
            return "the ids are not those of the processor, which tokenises the expanded text"
    return None


def _serve(case: dict[str, Any], reply: Any) -> None:
    # The tokenizers library prints megabytes about the gaps between a stand-in's ids.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    run_deployment(case["deployment"], [case["request"]], reply)


def _run(case: dict[str, Any]) -> dict[str, Any]:
    """Run a case in its own process, since a server changes vLLM's globals."""
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(case, sender.send))
    child.start()
    sender.close()
    result: dict[str, Any] = answers.recv()
    if "budget" in result and "could_not_run" not in result:
        result |= answers.recv()
    child.join()
    return result


def main(finding: dict[str, Any], cases: dict[str, Any], files: dict[str, Any]) -> None:
    model = finding["model"]
    if not files and not Path(model).is_dir():
        from huggingface_hub import snapshot_download

        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.model", "*.txt"])
    prepare({})
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            for file, value in (files | case.get("files", {})).items():
                Path(folder, file).write_text(json.dumps(value))
            case["deployment"]["model"] = folder if files else model
            symptom = _symptom(_run(case), case, finding["code"])
        print(f"{name}: FAULT: {symptom}" if symptom else f"{name}: passes", flush=True)
        if name == "request" and not symptom and finding["code"] != "none":
            versions = f"vLLM {finding['vllm']} (transformers {finding['transformers'] or 'any'})"
            print(f"So {finding['code']} does not show here. It was reported on {versions}.")

"""A report's second script: mmlab's harness around real vLLM, with one finding's cases."""

import re
from dataclasses import replace
from typing import Any

from mmlab.core.finding import Finding
from mmlab.core.storage import to_plain
from mmlab.models.stand_in import stand_in_files
from mmlab.real.job import describe_deployment, describe_request
from mmlab.real.session import HARNESS
from mmlab.show.python_source import literal
from mmlab.simulate.simulation import Simulation

_HEADER = '''"""The fault and its passing control in the installed vLLM, with no GPU or weights.

Start with the short script beside this one, which uses only vLLM's public API. This one is for a
machine that cannot load the model, and needs only vLLM and Pillow.

What runs unchanged: vLLM's argument parser, API server, chat parsing, multimodal processor and
scheduler. The fault lies in these, before the model is ever called.

What is replaced, and why:
- The GPU, by a description of the reporter's card. vLLM chooses its defaults by asking the card.
- The compiled kernels, by empty modules. They are imported, and never called.
- The engine's process, by a loop that steps the real scheduler with a model that always says one
  token. A request that is given no token for several steps in a row has hung.
- Where FILES is not empty, the model's files, which may be gated, by its config and a small
  tokenizer with the same special tokens and newlines.

FINDING and CASES below say what is run. The rest is the same for every report.
"""
'''
_IMPORT = re.compile(r"(?m)^from (\w+) import (?:\([^)]*\)|.*)\n")


def _case(seen: Simulation) -> dict[str, Any]:
    family = seen.server.family
    return {
        "request": describe_request(seen.request, seen.server),
        "deployment": describe_deployment(seen.server) | {"find_largest_item": False},
        "bos": family.atoms.get(family.bos or ""),
    }


def harness_data(
    finding: Finding | None, observed: dict[str, Simulation], public_model: str
) -> dict[str, Any]:
    server = observed["request"].server
    cases, model, files = {name: _case(each) for name, each in observed.items()}, server.model, {}
    if model.family.has_formula:
        # The built-in config: a folder's own may name the user's paths.
        config = model.family.built_in_files(model.known_as)["config.json"]
        texts = [each.request.text for each in observed.values()]
        files = stand_in_files(replace(model, config=config), texts)
        del files["chat_template.json"]  # the tokenizer's config holds it too
    if control := observed.get("control"):
        theirs, ours = control.server.deployment, server.deployment
        if files and theirs.transformers != ours.transformers and theirs.vllm == ours.vllm:
            # One environment has one transformers, so the control spells the dropped key out.
            key = {"sliding_window_pattern": 6}
            text = {"text_config": config["text_config"] | key} if "text_config" in config else key
            cases["control"]["files"] = {"config.json": config | text}
        elif theirs.vllm != ours.vllm:
            del cases["control"]
    stated = {
        "code": finding.code if finding else "none",
        "message": finding.message if finding else "No fault is known in this request.",
        "control": finding.fix if finding and "control" in cases else None,
        "model": public_model,
        "vllm": server.deployment.vllm or server.release.name,
        "transformers": server.deployment.transformers,
    }
    plain: dict[str, Any] = to_plain({"finding": stated, "cases": cases, "files": files})
    return plain


def _sources(module: str, found: dict[str, str]) -> dict[str, str]:
    """A module of the harness, after those of its neighbours that it imports."""

    def inline(statement: re.Match[str]) -> str:
        if not (HARNESS / f"{statement[1]}.py").exists():
            return statement[0]
        _sources(statement[1], found)
        return ""

    if module not in found:
        found[module] = _IMPORT.sub(inline, (HARNESS / f"{module}.py").read_text("utf-8"))
    return found


def no_gpu_script(data: dict[str, Any]) -> str:
    files = "".join(f"    {name!r}: {value!r},\n" for name, value in data["files"].items())
    return "\n".join(
        [
            _HEADER,
            f"FINDING = {literal(data['finding'])}",
            f"CASES = {literal(data['cases'])}",
            f"FILES = {{\n{files}}}\n",
            *(f"{source}\n" for source in _sources("reproduce", {}).values()),
            'if __name__ == "__main__":\n    main(FINDING, CASES, FILES)\n',
        ]
    )

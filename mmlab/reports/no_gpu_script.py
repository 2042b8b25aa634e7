"""Writes a report's second script, which runs its cases in real vLLM inside mmlab's harness."""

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

_HEADER = '''"""Runs the fault and a passing control in the installed vLLM, without a GPU.

Start with the short script beside this one, which uses only vLLM's public API. This one is for a
machine that cannot load the model, and needs only vLLM and Pillow.

What runs unchanged: vLLM's argument parser, API server, chat parsing, multimodal processor and
scheduler. The fault is in these, before the model is ever called.

What is replaced, and why:
- The GPU, by a description of the reporter's card. vLLM chooses its defaults by asking the card.
- The compiled kernels, by empty modules. They are imported, and never called.
- The engine's process, by a loop that steps the real scheduler with a model that always returns
  the same token. A request that gets no token for several steps in a row has hung.
- The model's files, which may be gated, by those in FILES if it has any: a config and a small
  tokenizer with the same special tokens and newlines.

FINDING and CASES below say what is run. The rest is the same for every report.
"""
'''
_IMPORT = re.compile(r"(?m)^from (\w+) import (?:\([^)]*\)|.*)\n")


def _case(simulation: Simulation) -> dict[str, Any]:
    family = simulation.server.family
    return {
        "request": describe_request(simulation.request, simulation.server),
        "deployment": describe_deployment(simulation.server) | {"find_largest_item": False},
        "bos": family.atoms.get(family.bos or ""),
    }


def harness_data(
    finding: Finding | None, simulations: dict[str, Simulation], public_model: str
) -> dict[str, Any]:
    """Return the script's data as JSON values, for the cases "request" and "control"."""
    server = simulations["request"].server
    cases = {name: _case(simulation) for name, simulation in simulations.items()}
    model, files = server.model, {}
    if model.family.has_formula:
        # A folder's own config may have the user's paths in it.
        config = model.family.built_in_files(model.known_as)["config.json"]
        texts = [simulation.request.text for simulation in simulations.values()]
        files = stand_in_files(replace(model, config=config), texts)
        del files["chat_template.json"]  # the tokenizer's config holds it too
    if control := simulations.get("control"):
        theirs, ours = control.server.deployment, server.deployment
        if files and theirs.transformers != ours.transformers and theirs.vllm == ours.vllm:
            # An environment has one transformers, so the control sets the dropped key itself.
            key = {"sliding_window_pattern": 6}
            text = {"text_config": config["text_config"] | key} if "text_config" in config else key
            cases["control"]["files"] = {"config.json": config | text}
        elif theirs.vllm != ours.vllm:
            del cases["control"]
    stated = {
        "code": finding.code if finding else "none",
        "message": finding.message if finding else "mmlab found no fault in this request.",
        "control": finding.fix if finding and "control" in cases else None,
        "model": public_model,
        "vllm": server.deployment.vllm or server.release.name,
        "transformers": server.deployment.transformers,
    }
    plain: dict[str, Any] = to_plain({"finding": stated, "cases": cases, "files": files})
    return plain


def _sources(module: str, sources: dict[str, str]) -> dict[str, str]:
    """Add a harness module's source to `sources`, after the harness modules that it imports."""

    def inline(statement: re.Match[str]) -> str:
        if not (HARNESS / f"{statement[1]}.py").exists():
            return statement[0]
        _sources(statement[1], sources)
        return ""

    if module not in sources:
        sources[module] = _IMPORT.sub(inline, (HARNESS / f"{module}.py").read_text("utf-8"))
    return sources


def no_gpu_script(data: dict[str, Any]) -> str:
    return "\n".join(
        [
            _HEADER,
            f"FINDING = {literal(data['finding'])}",
            f"CASES = {literal(data['cases'])}",
            f"FILES = {literal(data['files'])}\n",
            *(f"{source}\n" for source in _sources("reproduce", {}).values()),
            'if __name__ == "__main__":\n    main(FINDING, CASES, FILES)\n',
        ]
    )

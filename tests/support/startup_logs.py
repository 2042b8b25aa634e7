"""Figures from public start-up logs, beside the estimate. Run this module for docs/memory.md's table.

`fitted` marks the logs that were looked at while the estimate's factors were chosen. `inferred`
says what a log does not state itself.
"""

import json
import tempfile
from pathlib import Path

from mmlab.read.case import read_case
from mmlab.simulate.simulate import simulate

GIB = 2**30
LOGS = json.loads((Path(__file__).parents[1] / "data" / "startup-logs.json").read_text("utf-8"))


def serve_command(entry, folder):
    if "config" in entry:
        (folder / "config.json").write_text(json.dumps(entry["config"]))
    return entry["serve"].replace("MODEL", str(folder))


def account_for(entry, folder):
    """With the logged weights, so that only the rest is estimated."""
    log = f"INFO Model loading took {entry['weights_gib']} GiB and 1.0 seconds"
    case = read_case(
        serve=serve_command(entry, folder), gpu=entry["gpu"], vllm=entry["vllm"], log=log
    )
    return simulate(case).startup.memory.account


def logged_overhead(entry):
    return entry["usable_gib"] - entry["weights_gib"] - entry["kv_cache_gib"]


if __name__ == "__main__":
    for each in LOGS:
        with tempfile.TemporaryDirectory() as scratch:
            low, estimate, high = (size / GIB for size in account_for(each, Path(scratch)).overhead)
        logged, fitted = logged_overhead(each), "yes" if each["fitted"] else "no"
        print(
            f"| {each['name']} | {each['vllm']} | {fitted} | {logged:.1f} "
            f"| {estimate:.1f} ({low:.1f} to {high:.1f}) | {estimate / logged - 1:+.0%} |"
        )

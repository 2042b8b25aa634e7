"""Deployments whose weights and KV cache a real release counts, and the record of its counts.

`python -m tests.support.kv_cache RELEASE [CASE ...]` runs cases, by default all, and
puts them into the record.
"""

import json
import sys
from pathlib import Path

from packaging.version import Version

from mmlab.core.progress import silent
from mmlab.read.case import read_case
from mmlab.real.job import describe_deployment
from mmlab.real.run import ask_worker, model_folder
from mmlab.real.session import WARM
from mmlab.simulate.simulate import simulate
from tests.support.assets import real_vllm

RECORD = Path(__file__).parents[1] / "data" / "kv-cache-runs.json"
AVAILABLE = 400 * 2**30  # so much that two decimals of the logged concurrency say a lot
CASES = {
    "windows": "google/gemma-3-27b-it --max-model-len 32768",
    "short": "google/gemma-3-4b-it --max-model-len 1000 --kv-cache-dtype fp8 -tp 8",
    "stages": "google/gemma-3-12b-it --max-model-len 20000 -tp 2 -pp 2",
    "no hybrid": "google/gemma-3-1b-it --disable-hybrid-kv-cache-manager",
    "guard": "meta-llama/Llama-Guard-4-12B --max-model-len 16384 -tp 2",
    "chunks": "meta-llama/Llama-4-Scout-17B-16E-Instruct --max-model-len 65536 -tp 8",
    "two head sizes": "google/gemma-4-31B-it --max-model-len 32768 --max-num-batched-tokens 4096",
    "shared": "google/gemma-4-E4B-it --max-model-len 32768 --max-num-batched-tokens 4096",
    "states": "Qwen/Qwen3.5-9B --max-model-len 32768",
}


def case_of(name, release):
    gpu = "H100" if "fp8" in CASES[name] else "A100"  # Gemma 3 has no fp8 cache on an A100
    return read_case(serve=f"vllm serve {CASES[name]}", vllm=release, gpu=gpu)


def run_real(name, release):
    simulation = simulate(case_of(name, release))
    with WARM.session(real_vllm(release), patched=False) as session:
        folder, _ = model_folder(simulation, session)
        deployment = describe_deployment(simulation.server) | {"model": str(folder)}
        run = ask_worker(simulation, deployment, session, silent, AVAILABLE)
    assert "least_mib" in run, run
    return run


def calculated(name, release):
    """What `run_real` returns, by mmlab's arithmetic."""
    account = simulate(case_of(name, release)).startup.memory.account
    setting = account.setting
    length, stages = setting.limits.max_model_len, setting.stages()
    caches = [setting.kv_cache(stage) for stage in stages]
    return {
        "weights": max(setting.weights(stage).estimate for stage in stages),
        "utilization": account.utilization,
        "least_mib": -(-max(cache.start_bytes(length) for cache in caches) // 2**20),
        "concurrency": min(cache.concurrency(AVAILABLE, length) for cache in caches),
    }


def has_the_same_cache(ours, real):
    """To the mebibyte, and to the two decimals that vLLM logs."""
    is_as_logged = f"{ours['concurrency']:.2f}" == f"{real['concurrency']:.2f}"
    has_same_share = real.get("utilization", ours["utilization"]) == ours["utilization"]
    return ours["least_mib"] == real["least_mib"] and is_as_logged and has_same_share


if __name__ == "__main__":
    runs = {(run["release"], run["case"]): run for run in json.loads(RECORD.read_text())}
    for case in sys.argv[2:] or CASES:
        runs[sys.argv[1], case] = {"release": sys.argv[1], "case": case} | run_real(
            case, sys.argv[1]
        )
    ordered = (runs[key] for key in sorted(runs, key=lambda key: (Version(key[0]), key[1])))
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, ordered)) + "\n]\n")

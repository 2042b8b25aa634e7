"""What a log shows without an error: a stall, no GPU, or another model than was meant."""

import re
from collections.abc import Iterator

from mmlab.core.case import Case, Log
from mmlab.core.finding import Finding, finding
from mmlab.core.secrets import redact
from mmlab.models.hints import hint_for

_IDLE = (
    r"prompt throughput: 0\.0 .*generation throughput: 0\.0 .*"
    r"(?:Running|Waiting|Pending): ([1-9]\d*) reqs"
)
_DEFAULT_MODELS = ("facebook/opt-125m", "Qwen/Qwen3-0.6B")
_ENGINE_RUNS = ("LLM engine (", "Application startup complete", "generation throughput")


def _no_platform(log: Log) -> Iterator[Finding]:
    """A driver on a node without a GPU logs the same line, and then its engine runs elsewhere."""
    said = next((line for line in log.lines if "No platform detected" in line), None)
    if said and not any(sign in line for line in log.lines for sign in _ENGINE_RUNS):
        message = "vLLM finds no GPU and no driver, and no engine starts in this log."
        fix = (
            "Check nvidia-smi in the same shell or container. Docker needs --gpus all, and a pod "
            "a limit for nvidia.com/gpu. The ordinary wheel does not run on a CPU."
        )
        yield finding("gpu-unavailable", message, fix=fix, evidence=redact(said)[:400], how="log")


def _stall(log: Log) -> Iterator[Finding]:
    if log.lines and "No available shared memory broadcast block" in log.lines[-1]:
        message = "The log ends with the engine waiting for a worker that is stuck, or compiling."
        fix = "Wait some minutes. Then try --enforce-eager, --ipc=host and NCCL_P2P_DISABLE=1."
        yield finding("worker-failed", message, "warning", fix=fix, how="log")
    if log.lines and "vLLM is using nccl==" in log.lines[-1]:
        message = "The log ends as the GPUs first talk to one another, where a start often hangs."
        fix = "Set NCCL_P2P_DISABLE=1, and serve with --disable-custom-all-reduce and --ipc=host."
        yield finding("worker-failed", message, "warning", fix=fix, how="log")
    statistics = [line for line in log.lines if "generation throughput" in line]
    if statistics and (idle := re.search(_IDLE, statistics[-1][:400])):
        message = f"The log ends with {idle[1]} request(s) open and no token read or written."
        evidence = redact(statistics[-1])[:400]
        yield finding("encoder-hang", message, "warning", evidence=evidence, how="log")


def _default_model(case: Case) -> Iterator[Finding]:
    """Old releases print the default beside the model that was named, so only the engine counts."""
    started = "\n".join(line for line in case.log.lines if "LLM engine (" in line)
    model = next((each for each in _DEFAULT_MODELS if f"config: model='{each}'" in started), None)
    if model and ((case.request and case.request.media) or hint_for(case.prose[:2000])):
        message = f"The server runs {model}, vLLM's default, which takes only text."
        fix = (
            "Name the vision model, as in `vllm serve MODEL`, or after a Docker image with --model."
        )
        yield finding("model-not-served", message, fix=fix, how="log")


def silent_faults(case: Case) -> Iterator[Finding]:
    yield from _no_platform(case.log)
    yield from _default_model(case)
    yield from _stall(case.log)

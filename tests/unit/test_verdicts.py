"""Broken inputs get their cause, healthy ones a tick, and public reports no tick or wrong cause."""

import pytest

import mmlab
from tests.support.cases import public_reports, verdict_cases

TICK = ("no fault found", None)
RIGHT = {
    "tp3": ("fault", "parallel-size"),
    "util90": ("fault", "flag-refused"),
    "autotool-noparser": ("fault", "flag-missing"),
    "wrong-name": ("fault", "model-not-served"),
    "wrong-port": ("fault", "server-unreachable"),
    "messages-to-completions": ("fault", "request-invalid"),
    "no-content-type": ("fault", "request-invalid"),
    "max-new-tokens": ("fault", "request-invalid"),
    "ollama-images": ("fault", "content-dropped"),
    "trailing-comma": ("fault", "request-invalid"),
    "log-401": ("fault", "api-key-refused"),
    "log-exit137": ("fault", "engine-died"),
    "docker-nogpu": ("warning", "gpu-unavailable"),
    "domain": ("fault", "media-not-allowed"),
    "tf5-old-vllm": ("fault", "version-mismatch"),
    "qwen3-recipe": TICK,
    "pair": TICK,
    "log-plain": TICK,
    "log-triton-kernels": TICK,
    "offline-exit": TICK,
    "prose-works": TICK,
    "postgres": ("fault", "unknown-error"),
}
# These say that something failed, and claim no cause.
NO_CAUSE = {"unknown-error", "engine-died", "cuda-error", "request-timeout", "server-unreachable"}
# These pastes have a second, real fault beside the one that their thread is about.
ALSO_TRUE = {
    "vllm-project/vllm/issues/40290": "model-not-served",  # no --served-model-name gemma
    "vllm-project/vllm/issues/9284": "content-dropped",  # the API has no multi_modal_data
}


@pytest.mark.parametrize("case", verdict_cases(), ids=lambda case: case["name"])
def test_the_verdict_is_the_right_one(case):
    found = mmlab.diagnose(case["paste"], **case["arguments"])
    worst = next((finding.code for finding in found.findings if finding.severity != "note"), None)
    assert (found.status, worst) == RIGHT[case["name"]], found.summary
    assert ("✓" in mmlab.text(found)) == (case["kind"] == "healthy")


@pytest.mark.parametrize("report", public_reports(), ids=lambda report: report["source"])
def test_a_public_report_gets_no_tick_and_no_wrong_cause(report):
    try:
        found = mmlab.diagnose(report.get("paste"), **report["arguments"])
    except mmlab.MmlabError:
        return  # a refusal asks for more, and claims nothing
    assert found.status != "no fault found"
    if found.errors:
        true = {*NO_CAUSE, *(report["expect"] or ()), ALSO_TRUE.get(report["source"])}
        assert found.errors[0].code in true, found.summary

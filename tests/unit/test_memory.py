"""Verdicts on GPU memory, their cures, and the views of them."""

import json
import subprocess
import sys

import pytest

import mmlab
from mmlab.cli import main
from mmlab.simulate.memory.verdict import MEMORY_CODES
from tests.support.figures import flaws

GIB = 2**30
PHOTO = [{"role": "user", "content": ["What is this?", (1024, 1024)]}]
QWEN_LOG = """\
INFO 10-11 10:42:14 [gpu_worker.py:298] Available KV cache memory: 13.69 GiB
ValueError: To serve at least one request with the models's max seq len (262144), (24.00 GiB KV \
cache is needed, which is larger than the available KV cache memory (13.69 GiB). Based on the \
available memory, the estimated maximum model length is 149520.
"""


def memory_findings(command, gpu, **more):
    found = mmlab.diagnose(serve=f"vllm serve {command}", gpu=gpu, **more)
    return [each for each in found.findings if each.code in MEMORY_CODES]


@pytest.mark.parametrize(
    ("command", "gpu", "vllm", "code"),
    [
        ("google/gemma-3-27b-it", "T4", None, "out-of-memory"),
        ("google/gemma-3-27b-it", "Tesla T4", "0.9.0", "out-of-memory"),
        ("meta-llama/Llama-Guard-4-12B --dtype bfloat16", "L4", None, "out-of-memory"),
        ("meta-llama/Llama-Guard-4-12B", "NVIDIA L4", "0.9.2", "out-of-memory"),
        ("guard4 --quantization fp8 --max-model-len 4096", "L4", "0.10.0", "out-of-memory"),
        ("Qwen/Qwen2.5-VL-72B-Instruct", "A100", "0.11.0", "out-of-memory"),  # at either size
        ("guard4 --max-model-len 131072", "A100-SXM4-40GB", None, "kv-cache-too-small"),
        (
            "gemma3-4b --max-model-len 4096 --gpu-memory-utilization 0.3",
            "L4",
            None,
            "out-of-memory",
        ),
    ],
)
def test_what_cannot_start_is_a_fault_and_every_cure_fits(command, gpu, vllm, code):
    found = mmlab.diagnose(serve=f"vllm serve {command}", gpu=gpu, vllm=vllm)
    assert code in [each.code for each in found.errors]
    for each in found.errors:
        cured = each.passing.deployment
        assert cured.gpu == gpu
        assert mmlab.diagnose(serve=cured).errors == ()
        assert mmlab.memory(serve=cured).finding is None


@pytest.mark.parametrize(
    ("command", "gpu", "vllm"),
    [
        ("google/gemma-3-12b-it -tp 4 --max-model-len 8192", "L4", "0.10.0"),
        ("google/gemma-3-4b-it", "L4", None),
        ("google/gemma-3-27b-it --max-model-len 32768", "H100", "0.10.1"),
        (
            "meta-llama/Llama-4-Scout-17B-16E-Instruct -tp 8 --max-model-len 1000000",
            "H100",
            "0.8.3",
        ),
        ("Qwen/Qwen2.5-VL-72B-Instruct -tp 4", "A100-SXM4-80GB", "0.8.5"),
        ("RedHatAI/gemma-3-27b-it-quantized.w4a16 --max-model-len 8192", "L40S", "0.10.1"),
        ("/models/Qwen2.5-VL-32B-Instruct-AWQ --max-model-len 8192", "A6000", "0.10.1"),
        ("guard4 --cpu-offload-gb 10 --max-model-len 4096", "L4", None),
    ],
)
def test_what_fits_raises_no_alarm(command, gpu, vllm):
    assert memory_findings(command, gpu, vllm=vllm) == []


@pytest.mark.parametrize(
    ("command", "gpu", "words"),
    [
        ("gemma3-27b --max-model-len 8192", "A100", "needs the 80 GB one"),
        ("guard4", "A100 40GB", "context length is assumed"),
        ("guard4 --max-model-len 73728", "A100 40GB", "may not start"),
        ("/mnt/model --served-model-name gemma-3-27b-it", "L4", "from its name alone"),
        ("gemma3-27b $MORE_FLAGS", "L4", "may hold more flags"),
        ("/srv/gemma-3-27b-it-pruned", "L4", "from its name alone"),
    ],
)
def test_a_verdict_that_rests_on_a_guess_is_a_warning(command, gpu, words):
    (found,) = memory_findings(command, gpu)
    assert (found.severity, found.outcome, words in found.message) == ("warning", "ok", True)


@pytest.mark.parametrize(
    ("command", "gpu", "words"),
    [
        ("gemma3-27b", None, "no GPU is named"),
        ("gemma3-27b", "MI300X", "size of the GPU"),
        ("/srv/my-gemma3", "L4", "size of '/srv/my-gemma3'"),
        ("gemma3-27b -tp $TP", "L4", "--tensor-parallel-size is '$TP'"),
    ],
)
def test_the_headline_says_where_memory_was_not_checked(command, gpu, words):
    found = mmlab.diagnose(serve=f"vllm serve {command}", gpu=gpu, vllm="0.35.0")
    assert found.errors == ()
    assert "not checked" in found.summary.lower()
    assert words in mmlab.text(found)
    with pytest.raises(mmlab.MmlabError):
        mmlab.memory(serve=f"vllm serve {command}", gpu=gpu)


def test_a_memory_finding_hides_no_other():
    found = mmlab.diagnose(PHOTO, serve="vllm serve guard4", gpu="L4", vllm="0.9.2")
    assert [each.code for each in found.errors] == ["encoder-hang", "out-of-memory"]
    assert "--max-num-batched-tokens 2467" in found.findings[0].fix


def test_a_cure_for_another_fault_is_made_to_fit():
    command = "vllm serve gemma3-4b --dtype half --max-model-len 3000"
    (found,) = mmlab.diagnose(serve=command, gpu="T4", vllm="0.8.2").errors
    cured = mmlab.memory(serve=found.passing.deployment)
    assert (found.code, cured.dtype, cured.finding) == ("float16-overflow", "float32", None)
    assert not mmlab.memory("gemma3-4b", gpu="T4", vllm="0.8.2", dtype="float32").fits


def test_cures_are_ranked_by_their_cost():
    found = mmlab.memory(
        "Qwen/Qwen2.5-VL-7B-Instruct",
        gpu="A100 80GB",
        vllm="0.10.2",
        max_model_len=128000,
        gpu_memory_utilization=0.4,
    )
    assert [each.cost for each in found.cures] == [
        *("more of the GPU", "fewer tiles or images", "a shorter context"),
        *("quantisation", "more GPUs", "a larger GPU"),
    ]
    assert all(mmlab.memory(serve=each.deployment).finding is None for each in found.cures)


def test_a_shorter_context_still_holds_the_request():
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30000}
    found = mmlab.memory("guard4", gpu="L4", request=body)
    assert min(each.deployment.max_model_len or 131072 for each in found.cures) > 30000


def test_budget_and_its_map_are_not_ok_on_a_server_that_cannot_start():
    fit = mmlab.budget((336, 336), "guard4", gpu="L4")
    assert (fit.outcome, fit.verdict.cause) == ("error", "out-of-memory")
    assert mmlab.budget((336, 336), "guard4", gpu="L4", **fit.flags).outcome == "ok"
    sizes = mmlab.budget_map("guard4", gpu="L4", points=8)
    assert sizes.faults.all()
    assert "weights take 22.4 GiB" in sizes.summary


def test_a_logs_figures_replace_the_estimate():
    setup = {
        "serve": "vllm serve Qwen/Qwen3-VL-30B-A3B-Instruct",
        "vllm": "0.11.0",
        "log": QWEN_LOG,
    }
    for gpu in ("A800-SXM4-80GB", None):
        found = mmlab.memory(gpu=gpu, **setup)
        assert found.kv_cache_range == (int(13.69 * GIB),) * 2
        assert found.kv_bytes_per_request == 24 * GIB
        assert found.longest_context == pytest.approx(149520, abs=32)
        first = mmlab.diagnose(gpu=gpu, **setup).findings[0]
        assert (first.code, first.severity) == ("kv-cache-too-small", "error")
        assert first.passing
        assert "--max-model-len" in first.fix


def test_a_server_that_is_seen_to_run_has_no_memory_fault():
    log = (
        "INFO 08-31 08:05:09 [launcher.py:37] Route: /health\nINFO: Application startup complete.\n"
    )
    assert memory_findings("gemma3-27b", "L4", log=log) == []


def test_the_images_share_of_the_users_requests(tmp_path):
    setup = {"gpu": "A100 40GB", "max_model_len": 8192}
    small, large = (
        mmlab.memory("guard4", images=size, **setup) for size in ((336, 336), (4000, 4000))
    )
    assert (small.load.media_tokens, large.load.media_tokens) == (147, 2467)
    # 48 layers of 8 heads of 2 × 128 numbers, for 2467 + 100 + 256 tokens in blocks of 64.
    assert large.load.kv_bytes == 48 * 8 * 256 * 2 * 2880
    assert large.load.at_once == large.kv_cache_bytes // large.load.kv_bytes
    assert large.load.at_once < small.load.at_once < small.load.at_once_without_media
    assert min(large.by_tiles.at_once) == large.load.at_once

    lines = [
        {"messages": [{"role": "user", "content": ["Hi", [side, side]]}]} for side in (336, 4000)
    ]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    both = mmlab.memory("guard4", request=tmp_path / "requests.jsonl", **setup).load
    assert (both.requests, both.media_tokens) == (2, (147 + 2467) // 2)


def test_the_command_prints_the_fixed_keys_and_imports_no_torch():
    program = "import sys, mmlab.cli; code = mmlab.cli.main(sys.argv[1:]); assert 'torch' not in sys.modules; sys.exit(code)"
    command = ["memory", "--serve", "vllm serve google/gemma-3-27b-it", "--gpu", "T4", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", program, *command], capture_output=True, check=False
    )
    found = json.loads(done.stdout)
    assert (done.returncode, done.stderr, found["fits"], found["concurrency"]) == (1, b"", False, 0)
    assert found["weights_bytes"] > found["kv_bytes_per_request"] > 0


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--serve", "vllm serve gemma3-4b", "--gpu", "L4", "--image", "640x480"], 0, "It fits"),
        (["--serve", "vllm serve gemma3-4b"], 2, "Name the GPU"),
        (["--gpu", "L4"], 2, "Name the model"),
        (
            ["--serve", "vllm serve guard4 --gpu-memory-utilization 90", "--gpu", "L4"],
            2,
            "at most 1",
        ),
    ],
)
def test_the_commands_exit_status(arguments, status, words, capsys):
    assert main(["memory", *arguments]) == status
    assert words in "".join(capsys.readouterr())


@pytest.mark.parametrize("gpu", ["A100 40GB", "L4"])
def test_the_views(gpu):
    found = mmlab.memory("guard4", gpu=gpu, max_model_len=8192, images=(1024, 1024))
    assert flaws(mmlab.plot(found)) == []
    assert "22.4 GiB" in mmlab.html(found)
    total = mmlab.table(found)["bytes"].sum()
    assert total == found.usable_bytes if found.fits else total > found.usable_bytes


def test_enough_memory_does_not_pass_for_a_request_that_runs():
    found = mmlab.memory("guard4", gpu="A100 80GB", vllm="0.9.2", images=(1024, 1024))
    assert (found.fits, found.errors[0].code) == (True, "encoder-hang")
    assert "hangs forever" in found.summary


def test_the_explorers_bar_follows_its_controls():
    explorer = mmlab.explore(mmlab.budget((336, 336), "guard4", gpu="L4", max_model_len=8192))
    explorer.controls["plot"].value = "memory"
    assert (explorer.result.outcome, explorer.memory.result.fits) == ("error", False)
    explorer.controls["take_flags"].click()
    assert (explorer.result.outcome, explorer.memory.result.fits) == ("ok", True)
    assert explorer.memory.result.load.media_tokens == 147


def test_without_the_command_one_gpu_is_only_a_guess():
    (found,) = [
        e for e in mmlab.diagnose(model="guard4", gpu="L4").findings if e.code in MEMORY_CODES
    ]
    assert (found.severity, "without the serve command" in found.message) == ("warning", True)
    assert mmlab.memory("guard4", gpu="L4").finding.severity == "error"


def test_memory_ranks_after_another_error():
    found = mmlab.diagnose(PHOTO, serve="vllm serve gemma4 --dtype half", gpu="L4")
    assert [each.code for each in found.errors] == ["float16-overflow", "out-of-memory"]

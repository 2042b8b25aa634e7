"""The flag checks, against what each release's own parser said of the same command lines."""

import json
import shlex
from pathlib import Path

import pytest

import mmlab
from mmlab.analysis.matrix import matrix_releases
from mmlab.core.case import Understood
from mmlab.core.flags import parsers, parsers_for
from mmlab.read.flags import split_flags
from mmlab.read.serve import read_deployment
from mmlab.simulate.command_checks import refusals

VERDICTS = json.loads((Path(__file__).parents[1] / "data" / "parser-verdicts.json").read_text())
GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"


def is_accepted(words, release):
    flags, bare = split_flags(words)
    reading = Understood(launcher="vllm serve", flags=tuple(flags))
    return len(bare) < 2 and not list(refusals(reading, release))


def test_the_recorded_releases_are_those_of_the_matrix():
    assert [each.release for each in parsers()] == matrix_releases()


@pytest.mark.parametrize("command", VERDICTS)
def test_the_check_agrees_with_each_real_parser(command):
    accepting = [e.release for e in parsers() if is_accepted(shlex.split(command), e.release)]
    assert accepting == VERDICTS[command].split()


def test_a_spelled_command_is_accepted_and_means_the_same():
    for command, releases in VERDICTS.items():
        for release in releases.split()[::6] if command[-2:] != " 4" else ():
            read = read_deployment(f"vllm serve {command}").changed(vllm=release)
            assert is_accepted(shlex.split(read.command())[2:], release), (command, release)
            assert read_deployment(read.command()).changed(vllm=release) == read


@pytest.mark.parametrize(
    ("flags", "vllm", "fix"),
    [
        ("--max-num-batch-tokens 4096", "0.35.0", "Write --max-num-batched-tokens 4096 in place"),
        ("--max-num-batch-tokens 4096", None, "Write --max-num-batched-tokens 4096 in place"),
        ("--limit-mm-per-prompt image=4,video=1", "0.10.0", """'{"image": 4, "video": 1}'"""),
        ("""--limit-mm-per-prompt '{"image": 4}'""", "0.8.4", "--limit-mm-per-prompt image=4 in"),
        ("--limit-mm-per-prompt.image 4", "0.8.4", "--limit-mm-per-prompt image=4 in"),
        (
            """--mm-processor-kwargs "{'do_pan_and_scan': True}" """,
            "0.35.0",
            '"do_pan_and_scan": true',
        ),
        (
            "--disable-chunked-prefill --max-model-len 2k",
            "0.32.0",
            "--no-enable-chunked-prefill in",
        ),
        ("--enforce-eager true", "0.35.0", "Write --enforce-eager in place"),
        ("--dtype bf16", "0.35.0", "Write --dtype bfloat16"),
        ("--max-model-len 32,768", "0.35.0", "Write --max-model-len 32768"),
        ("--swap-space 4", "0.35.0", "Leave out --swap-space 4"),
    ],
)
def test_a_refused_flag_gets_the_spelling_that_the_release_takes(flags, vllm, fix):
    found = mmlab.diagnose(serve=f"vllm serve {GEMMA} {flags}", vllm=vllm, gpu="L4")
    assert [each.code for each in found.errors] == ["flag-refused"]
    assert fix in found.findings[0].fix
    assert "not-checked" not in found.codes
    passing = found.findings[0].passing.deployment.command()
    assert not mmlab.diagnose(serve=passing, vllm=vllm, gpu="L4").errors


def test_a_mistyped_flag_is_in_no_passing_command():
    request = [{"role": "user", "content": ["Ok?", (4000, 4000)]}]
    serve = f"vllm serve {GUARD} --max-num-batch-tokens 2048"
    found = mmlab.diagnose(request, serve=serve, vllm="0.9.2", gpu="A100")
    assert [each.code for each in found.errors] == ["flag-refused", "encoder-hang"]
    assert "batch-tokens" not in found.errors[1].passing.deployment.command()


def test_a_mistyped_keyword_of_the_llm_class():
    found = mmlab.diagnose(f"llm = LLM('{GEMMA}', max_model_length=4096)", vllm="0.35.0")
    assert found.errors[0].fix == "Write max_model_len for max_model_length."


@pytest.mark.parametrize(
    ("flags", "vllm"),
    [("--swap-space 4", None), ("--omni", "0.35.0"), ("--max-num-batch-tokens 9000", "0.99.0")],
)
def test_a_flag_that_another_build_may_take_is_a_warning(flags, vllm):
    found = mmlab.diagnose(serve=f"vllm serve {GEMMA} {flags}", vllm=vllm, gpu="L4")
    assert (found.codes[0], found.errors) == ("flag-refused", ())


def test_a_release_that_was_not_recorded_takes_what_either_neighbour_takes():
    assert [each.release for each in parsers_for("0.9.3.dev7+g1")] == ["0.9.2", "0.10.0"]
    assert is_accepted(
        ["m", "--limit-mm-per-prompt", "image=4", "--interleave-mm-strings"], "0.9.3.dev7"
    )


def test_a_log_shows_that_an_old_flag_was_taken():
    found = mmlab.diagnose(f"vllm serve {GEMMA} --swap-space 4\nRuntimeError: CUDA out of memory.")
    assert (found.codes[0], "flag-refused" in found.codes) == ("out-of-memory", False)


def test_the_logs_refusal_and_the_tables_are_one_finding():
    log = "vllm: error: unrecognized arguments: --max-num-batch-tokens 4096"
    found = mmlab.diagnose(f"vllm serve {GEMMA} --max-num-batch-tokens 4096\n{log}", vllm="0.35.0")
    (error,) = found.errors
    assert (error.how, error.fix[:35]) == (
        "calculated and log",
        "Write --max-num-batched-tokens 4096",
    )


def test_a_scan_refuses_a_mistyped_limit(tmp_path):
    with pytest.raises(mmlab.MmlabError, match="Write --max-num-batched-tokens"):
        mmlab.scan(tmp_path, serve=f"vllm serve {GUARD} --max-num-batch-tokens 4096")

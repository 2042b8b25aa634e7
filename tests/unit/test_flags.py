"""The flags as they are typed, against what each release's own parser said of the same lines."""

import json
from pathlib import Path

import pytest

import mmlab
from mmlab.core.flags import parsers, parsers_for
from mmlab.read.pasted import read_deployment
from scripts.record_matrix import matrix_releases
from tests.support.commands import parser_errors

VERDICTS = json.loads((Path(__file__).parents[1] / "data" / "parser-verdicts.json").read_text())
GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"


def is_accepted(command, release):
    return not parser_errors(f"vllm serve {command}", release)


def test_the_recorded_releases_are_those_of_the_matrix():
    assert [parser.release for parser in parsers()] == matrix_releases()


@pytest.mark.parametrize("command", VERDICTS)
def test_the_check_agrees_with_each_real_parser(command):
    accepting = [name for name in matrix_releases() if is_accepted(command, name)]
    assert accepting == VERDICTS[command].split()


def test_a_spelled_command_is_accepted_and_means_the_same():
    for command, releases in VERDICTS.items():
        for release in releases.split()[::6] if command[-2:] != " 4" else ():
            read = read_deployment(f"vllm serve {command}").changed(vllm=release)
            assert parser_errors(read.command(), release) == []
            assert read_deployment(read.command()).changed(vllm=release) == read


@pytest.mark.parametrize(
    ("flags", "vllm", "fixed"),
    [
        ("--max-num-batch-tokens 4096", "0.35.0", "--max-num-batched-tokens 4096"),
        ("--max-num-batch-tokens 4096", None, "--max-num-batched-tokens 4096"),
        ("--mem-fraction-static 0.85", "0.11.0", "--gpu-memory-utilization 0.85"),
        ("--limit-mm-per-prompt image=4", "0.10.0", """--limit-mm-per-prompt '{"image": 4}'"""),
        ("""--limit-mm-per-prompt '{"image": 4}'""", "0.8.4", "--limit-mm-per-prompt image=4"),
        ("--limit-mm-per-prompt.image 4", "0.8.4", "--limit-mm-per-prompt image=4"),
        (
            """--mm-processor-kwargs "{'do_pan_and_scan': True}" """,
            "0.35.0",
            """--mm-processor-kwargs '{"do_pan_and_scan": true}'""",
        ),
        (
            "--disable-chunked-prefill --max-model-len 2k",
            "0.32.0",
            "--max-model-len 2000 --no-enable-chunked-prefill",
        ),
        ("--enforce-eager true", "0.35.0", "--enforce-eager"),
        ("--dtype bf16", "0.35.0", "--dtype bfloat16"),
        ("--dtype torch.bfloat16", "0.35.0", "--dtype bfloat16"),
        ("--max-model-len 32,768", "0.35.0", "--max-model-len 32768"),
        ("--swap-space 4", "0.35.0", ""),
    ],
)
def test_a_refused_flag_gets_the_spelling_that_the_release_takes(flags, vllm, fixed):
    diagnosis = mmlab.diagnose(serve=f"vllm serve {GEMMA} {flags}", vllm=vllm, gpu="H100")
    (error,) = diagnosis.errors
    assert (error.code, "not-checked" in diagnosis.codes) == ("flag-refused", False)
    assert error.passing.deployment.command() == f"vllm serve {GEMMA} {fixed}".strip()


def test_a_mistyped_flag_is_in_no_passing_command():
    request = [{"role": "user", "content": ["Ok?", (4000, 4000)]}]
    serve = f"vllm serve {GUARD} --max-num-batch-tokens 2048"
    diagnosis = mmlab.diagnose(request, serve=serve, vllm="0.9.2", gpu="A100")
    assert [error.code for error in diagnosis.errors] == ["flag-refused", "encoder-hang"]
    assert "batch-tokens" not in diagnosis.errors[1].passing.deployment.command()


def test_a_mistyped_keyword_of_the_llm_class():
    diagnosis = mmlab.diagnose(f"llm = LLM('{GEMMA}', max_model_length=4096)", vllm="0.35.0")
    assert diagnosis.errors[0].passing.deployment.flags() == {"max_model_len": 4096}


@pytest.mark.parametrize(
    ("flags", "vllm", "status"),
    [
        ("--swap-space 4", None, "warning"),
        ("--omni", "0.35.0", "not checked"),
        ("--max-num-batch-tokens 9000", "0.99.0", "not checked"),
    ],
)
def test_a_flag_that_another_build_may_take_is_named_but_is_no_error(flags, vllm, status):
    diagnosis = mmlab.diagnose(serve=f"vllm serve {GEMMA} {flags}", vllm=vllm, gpu="L4")
    assert diagnosis.status == status
    assert flags.split()[0] in diagnosis.summary


def test_a_release_that_was_not_recorded_takes_what_either_neighbour_takes():
    assert [parser.release for parser in parsers_for("0.9.3.dev7+g1")] == ["0.9.2", "0.10.0"]
    assert is_accepted("m --limit-mm-per-prompt image=4 --interleave-mm-strings", "0.9.3.dev7")


def test_the_logs_refusal_and_the_tables_are_one_finding():
    log = "vllm: error: unrecognized arguments: --max-num-batch-tokens 4096"
    paste = f"vllm serve {GEMMA} --max-num-batch-tokens 4096\n{log}"
    (error,) = mmlab.diagnose(paste, vllm="0.35.0").errors
    assert error.how == "calculated and log"
    assert error.passing.deployment.max_num_batched_tokens == 4096

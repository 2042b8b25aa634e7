"""Which flags a real run gets."""

import pytest

from mmlab.core.facts import read_facts
from mmlab.core.flags import all_specs, long_flag, parsers
from mmlab.read.case import read_case
from mmlab.real.job import describe_deployment
from mmlab.real.passed_flags import is_safe
from mmlab.simulate.server import resolve

TABLE = read_facts("real_flags.toml")


def words_for(flags, model="google/gemma-3-4b-it"):
    server = resolve(read_case(serve=f"vllm serve {model} {flags}", vllm="0.36.0"))
    return describe_deployment(server)["arguments"]


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory-utilization 90",
        "--tensor-parallel-size 3",
        "--kv-cache-dtype fp8",
        "--quantization fp8",
        "--release-weight-page-cache",
        "--mamba-cache-mode align",
        "--cudagraph-capture-sizes 1 2 4",
        "--root-path /api/v1",
        """--compilation-config '{"cudagraph_mode": "NONE"}'""",
        """--speculative-config '{"model": "ngram", "num_speculative_tokens": 3}'""",
    ],
)
def test_a_flag_that_is_only_a_setting_is_passed_on(flags):
    assert flags.split()[0] in words_for(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--trust-remote-code",
        "--middleware timing",
        "--worker-cls my.Worker",
        "--tool-parser-plugin parser",
        "--chat-template mine",
        "--grpc",
        "--uds api",
        "--otlp-traces-endpoint collector",
        "--distributed-executor-backend ray",
        "--distributed-executor-backend my.Executor",
        "--generation-config /models/mine",
        "--never-heard-of 3",
        """--kv-transfer-config '{"kv_role": "kv_both"}'""",
        """--compilation-config '{"inductor_passes": {"first": "mine"}}'""",
        """--structured-outputs-config '{"reasoning_parser_plugin": "mine"}'""",
        """--speculative-config '{"model": "gpt2", "num_speculative_tokens": 3}'""",
        """--hf-overrides '{"text_config": {"auto_map": {"AutoModel": "mine"}}}'""",
    ],
)
def test_a_flag_that_names_code_a_file_or_a_host_is_withheld(flags):
    assert words_for(flags) == words_for("")


def test_the_server_keeps_to_loopback():
    assert words_for("--host 0.0.0.0 --port 8000 --api-key made-up") == words_for("")


def test_quantization_is_withheld_without_the_checkpoints_own_config():
    assert "--quantization" not in words_for("-q awq", "Qwen/Qwen2.5-VL-7B-Instruct-AWQ")


def test_the_table_names_real_flags():
    names = {*TABLE["never"], *TABLE["words"], *TABLE["any_text"]}
    assert names - all_specs().keys() == {"VLLM_ATTENTION_BACKEND"}


def test_no_release_takes_a_passed_flag_as_short_for_a_withheld_one():
    passed = [long_flag(name) for name in all_specs() if is_safe(name, 1)]
    for parser in parsers():
        for flag in passed:
            if len(meant := parser.completions(flag)) == 1:
                assert is_safe(parser.spellings[meant[0]].name, 1), (parser.release, flag, meant)

"""A serve command's verdict, against real releases, vLLM's own docs and one fault at a time."""

import json
from pathlib import Path

import pytest

import mmlab
from mmlab.core.facts import read_facts
from mmlab.core.flags import all_specs, arguments, cannot_matter, listings, parsers
from mmlab.core.release_facts import releases_with
from mmlab.read.case import read_case
from mmlab.simulate.command.checks import check_command, check_deployment
from mmlab.simulate.server import resolve
from mmlab.simulate.startup import start
from tests.support.commands import flag_names_in, parser_errors

QWEN = "vllm serve Qwen/Qwen2.5-VL-7B-Instruct"
TICK = "no fault found"


def rows_of(name):
    lines = (Path(__file__).parents[1] / "data" / name).read_text().splitlines()
    return [json.loads(line) for line in lines]


STARTS, DOCUMENTED = rows_of("startup-verdicts.jsonl"), rows_of("documented-commands.jsonl")


def start_findings(command, vllm, gpu="H100"):
    case = check_command(read_case(serve=command, vllm=vllm, gpu=gpu, forgiving=True))
    return (*case.input_findings, *start(resolve(case)).findings)


def stops(findings):
    return any(finding.outcome == "error" for finding in findings)


def test_no_command_that_a_real_release_refuses_passes():
    verdicts = {
        (row["command"], release): start_findings(row["command"], release, row["gpu"])
        for row in STARTS
        for release in row.get("refused", ())
    }
    assert [case for case, findings in verdicts.items() if not findings] == []
    assert sum(map(stops, verdicts.values())) / len(verdicts) > 0.9  # the rest are not checked


def test_no_command_that_a_real_release_accepts_is_said_not_to_start():
    wrong = [
        (row["command"], release)
        for row in STARTS
        for release in row.get("accepted", ())
        if "fails_later" not in row and stops(start_findings(row["command"], release, row["gpu"]))
    ]
    assert wrong == []


@pytest.mark.parametrize("row", DOCUMENTED, ids=lambda row: row["command"][-40:])
def test_a_command_from_vllms_docs_gets_its_tick(row):
    diagnosis = mmlab.diagnose(row["command"], vllm=row["vllm"], gpu=row["gpu"])
    assert (diagnosis.status == TICK) == ("no_tick_because" not in row), diagnosis.summary


@pytest.mark.parametrize(
    ("command", "settings", "code"),
    [
        (f"{QWEN} -tp 3", {"gpu": None}, "parallel-size"),
        (f"{QWEN} -tp 7", {}, "parallel-size"),  # 28 heads, but 4 KV heads
        (f"{QWEN} -tp 4", {"gpu": "2x A100 80GB"}, "parallel-size"),
        (f"{QWEN} -pp 32", {"gpu": None}, "parallel-size"),
        (f"CUDA_VISIBLE_DEVICES=0,1 {QWEN} -dp 4", {}, "parallel-size"),
        (f'CUDA_VISIBLE_DEVICES="" {QWEN}', {}, "gpu-unavailable"),
        ("vllm serve Qwen/Qwen3-VL-235B-A22B-Instruct-FP8 -tp 8", {}, "parallel-size"),
        (f"{QWEN} --gpu-memory-utilization 90", {"vllm": None, "gpu": None}, "flag-refused"),
        (f"{QWEN} --VLLM_ENABLE_V1_MULTIPROCESSING=1", {}, "flag-refused"),
        ("LLM('gemma3', temperature=0.1)", {}, "flag-refused"),
        (f"{QWEN} --port 80000", {}, "flag-refused"),
        (f"{QWEN} --enable-auto-tool-choice", {}, "flag-missing"),
        (f"{QWEN} --lora-modules a=/adapters/a", {}, "flag-missing"),
        (f"{QWEN} --ssl-keyfile key.pem", {}, "flag-missing"),
        (f"{QWEN} --enable-lora --max-lora-rank 48", {}, "flag-refused"),
        (f"{QWEN} --tokenizer-mode mistral", {}, "tokenizer-mode"),
        (f"{QWEN} --quantization awq", {}, "quantization-unsupported"),
        (f"{QWEN} --quantization bitsandbytes", {"vllm": "0.35.0"}, "quantization-unsupported"),
        (f"{QWEN}-AWQ --dtype half", {"gpu": "V100 32GB"}, "quantization-unsupported"),
        (f"VLLM_ATTENTION_BACKEND=FLASHINFER {QWEN}", {}, "kernel-unsupported"),
        (QWEN, {"vllm": "0.9.2", "transformers": "4.55.0"}, "version-mismatch"),
        (QWEN, {"transformers": "5.0.0"}, "version-mismatch"),
        (QWEN, {"vllm": "0.35.0", "transformers": "4.57.1"}, "version-mismatch"),
        ("vllm serve qwen3-vl", {"transformers": "4.56.2"}, "model-unsupported"),
        ("vllm serve qwen3-vl", {"vllm": "0.10.2"}, "model-unsupported"),
        ("vllm serve gemma4", {"vllm": "0.7.3"}, "model-unsupported"),
    ],
)
def test_what_will_fail_is_an_error_whose_fix_can_be_typed(command, settings, code):
    diagnosis = mmlab.diagnose(command, **{"vllm": "0.11.0", "gpu": "H100"} | settings)
    assert diagnosis.errors[0].code == code
    if passing := diagnosis.errors[0].passing:
        assert parser_errors(passing.deployment.command(), passing.deployment.vllm) == []


@pytest.mark.parametrize(
    ("command", "settings", "piece"),
    [
        (f"{QWEN} --never-heard-of 3", {}, "--never-heard-of"),
        (f"{QWEN} --worker-cls my.Worker", {}, "--worker-cls"),
        (f"{QWEN} --enable-lora --lora-modules a=/a", {}, "--lora-modules"),
        (f"{QWEN} --reasoning-parser deepseek_r1", {}, "deepseek_r1"),
        (f"{QWEN} --limit-mm-per-prompt.images 2", {}, "images"),
        (f"{QWEN} --mm-processor-kwargs.max_pixel 9", {}, "max_pixel"),
        (f"{QWEN} -tp $GPUS", {}, "$GPUS"),
        (f"{QWEN} --speculative-config.model Qwen/Qwen2.5-72B", {}, "Qwen2.5-72B"),
        (f"VLLM_NEVER_HEARD_OF=1 {QWEN}", {}, "VLLM_NEVER_HEARD_OF"),
        (f"LD_PRELOAD=/lib/x.so {QWEN}", {}, "LD_PRELOAD"),
        (f"VLLM_IMAGE_FETCH_TIMEOUT=1 {QWEN}", {}, "VLLM_IMAGE_FETCH_TIMEOUT"),
        (QWEN, {"vllm": "9.2"}, "9.2"),
        (QWEN, {"vllm": "0.12.7"}, "0.12.7"),
        (QWEN, {"vllm": "0.24.0", "transformers": "6.1"}, "6.1"),
        (QWEN, {"gpu": "Banana 80GB"}, "Banana"),
        (QWEN, {"gpu": "RTX A5000 Laptop GPU"}, "Laptop"),
        ("vllm serve acme/qwen2.5-vl-tuned", {}, "acme/qwen2.5-vl-tuned"),
    ],
)
def test_what_is_not_checked_is_named_in_the_headline(command, settings, piece):
    diagnosis = mmlab.diagnose(serve=command, **{"vllm": "0.19.0", "gpu": "H100"} | settings)
    assert diagnosis.status == "not checked"
    assert piece in diagnosis.summary


def test_a_value_is_refused_however_it_is_given():
    model, settings = "Qwen/Qwen2.5-VL-7B-Instruct", {"vllm": "0.11.0", "gpu": "H100"}
    results = (
        mmlab.diagnose(f"{QWEN} --gpu-memory-utilization 90", **settings),
        mmlab.diagnose(f"llm = LLM('{model}', gpu_memory_utilization=90)", **settings),
        mmlab.diagnose(serve={"model": model, "gpu-memory-utilization": 90}, **settings),
        mmlab.budget((640, 480), model, gpu_memory_utilization=90, **settings),
    )
    assert [result.errors[0].code for result in results] == ["flag-refused"] * len(results)


def test_a_fix_keeps_the_other_flags():
    command = f"{QWEN} -tp 3 --host 0.0.0.0 --api-key abcdef123456 --seed 3"
    (error,) = mmlab.diagnose(command, vllm="0.11.0", gpu="H100").errors
    assert flag_names_in(error.passing.deployment.command()) == flag_names_in(command)


def test_a_checkpoints_own_config_decides_its_quantization(tmp_path):
    config = {"model_type": "qwen2_5_vl", "quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    commands = (f"vllm serve {tmp_path} --quantization {name}" for name in ("gptq", "awq"))
    assert [stops(start_findings(command, "0.35.0")) for command in commands] == [False, True]


def test_every_listed_name_is_a_real_one_and_is_listed_once():
    table = read_facts("flag_effects.toml")
    groups = (table["modelled"], *table["harmless"])
    names = [name for group in groups for name in (*group.get("any", ()), *group.get("only", ()))]
    assert len(names) == len(set(names))
    flags = all_specs().keys() | {keyword for parser in parsers() for keyword in parser.keywords}
    is_flag = {name: name[0].islower() and "proxy" not in name for name in names}
    assert [name for name in names if is_flag[name] and name.split(".")[0] not in flags] == []
    variables = [name for name in names if name.startswith("VLLM_")]
    assert [name for name in variables if not releases_with("variables", name)] == []


def test_every_rule_holds_in_some_release():
    rules = read_facts("flag_rules.toml")
    kinds = ("needs", "excludes", "at_most", "cited")
    errors = [rule["error"] for kind in kinds for rule in rules[kind] if "error" in rule]
    assert [error for error in errors if not releases_with("errors", error)] == []


@pytest.mark.parametrize("parser", [parsers()[0], parsers()[-1]], ids=lambda parser: parser.release)
def test_every_recorded_flag_that_is_not_listed_withholds_the_tick(parser):
    listed = {name.split(".")[0] for name in listings()}
    for name in parser.specs.keys() - listed:
        spec = parser.specs[name]
        value = True if spec.values == "none" else next(reversed(spec.choices), "7")
        words = " ".join(arguments({name: value}, parser.release))
        case = read_case(serve=f"{QWEN} {words}", vllm=parser.release, forgiving=True)
        case = check_command(case)
        findings = (*case.input_findings, *check_deployment(resolve(case)), *case.reading.unread)
        assert findings, words
        assert not cannot_matter(name, value)


def test_only_a_harmless_value_cannot_matter():
    assert cannot_matter("swap_space", "4")
    assert cannot_matter("compilation_config", '{"cudagraph_mode": "NONE"}')
    assert not cannot_matter("swap_space", "400")
    assert not cannot_matter("compilation_config", '{"cudagraph_mode": "NONE", "backend": "x"}')
    assert not cannot_matter("gpu_memory_utilization", "0.9")


@pytest.mark.parametrize("vllm", ["0.9.2", "0.32.0", "0.36.0"])
def test_a_text_model_that_moved_to_the_transformers_backend_is_not_new(tmp_path, vllm):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}'
    )
    diagnosis = mmlab.diagnose(serve=f"vllm serve {tmp_path} --enable-lora", vllm=vllm)
    assert [finding.code for finding in diagnosis.findings if finding.code != "not-checked"] == []

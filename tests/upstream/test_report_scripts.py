"""The reports in data/reports, and printed commands, on the official releases."""

import json
import os
import re
import shlex
import subprocess
import zipfile
from functools import cache
from pathlib import Path

import pytest

import mmlab
from tests.support import assets

RUNNER = Path(__file__).parents[1] / "support" / "run_report_scripts.py"
NEW, OLD = "0.36.0", "0.9.2 4.53.1"
LOST = "Expected there to be 1 prompt placeholders"
HANGS = "SystemExit: request: no answer in 120 s"
# The release, what the no-GPU script says, and what the first script says.
EXAMPLES = {
    "gemma-hang": (NEW, "never scheduled", HANGS),
    "newline-merge": (NEW, LOST, LOST),
    "encoder-hang": (OLD, "never scheduled", HANGS),
    "attention-config": (OLD, "no layer is local", None),  # a wrong answer takes weights
}
TYPED = [
    "-tp 2 -dp 2 -O3 --served-model-name a b --port 9000 --api-key made-up --max-model-len 8k",
    "--tensor_parallel_size=2 --gpu-memory-utilization 0.85 -q fp8 --no-enable-prefix-caching",
    """--limit-mm-per-prompt image=2 --hf-overrides '{"rope_theta": 10000}' --host 10.0.0.1""",
    """--compilation-config '{"cache_dir": "/data/mine"}' --kv-transfer-config '{"kv_ip": "a"}'""",
    "--enable-auto-tool-choice --tool-call-parser pythonic --mm-processor-kwargs.do_pan_and_scan true",
    "--max-num-batched-tokens 256 --chat-template-content-format string --dtype half --seed 3",
]


def example(name, ending):
    return mmlab.sample(f"{name}-report{ending}")


def commands_in(markdown):
    lines = re.findall(r"(?m)^(?:\w+=\d )*vllm (serve .*)$", markdown)
    return [shlex.split(line) for line in lines]


def in_release(release, *arguments, **options):
    front_end = assets.real_vllm(*release.split())
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, front_end.path))}
    run = subprocess.run(
        [front_end.python, *arguments], env=env, capture_output=True, text=True, **options
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


def printed_for(flags, vllm):
    request = [{"role": "user", "content": ["Look", (64, 64)]}]
    found = mmlab.diagnose(request, serve=f"vllm serve google/gemma-3-4b-it {flags}", vllm=vllm)
    return commands_in(mmlab.report(found).to_bytes(".md").decode())


@cache
def ran(release):
    reports, commands = {}, []
    for name in (name for name, (its, _, _) in EXAMPLES.items() if its == release):
        markdown, opened = (
            example(name, ".md").read_text(),
            mmlab.open_report(example(name, ".json")),
        )
        (first,) = re.findall(r"(?s)```python\n(.*?)```", markdown)
        no_gpu = opened.to_bytes("_no_gpu.py").decode()
        assert "import mmlab" not in first + no_gpu
        cases = ["request", "control"] if '"control"' in first else ["request"]
        reports[name] = {"first": first, "no_gpu": no_gpu, "cases": cases}
        commands += commands_in(markdown)
    commands += [each for flags in TYPED for each in printed_for(flags, release.split()[0])]
    commands.append(["serve", "model", "--dp", "2", "--O3"])  # as mmlab once printed it
    asked = json.dumps({"reports": reports, "commands": commands})
    answer = json.loads(in_release(release, RUNNER, input=asked).splitlines()[-1])
    return answer["reports"], dict(zip(map(shlex.join, commands), answer["refusals"], strict=True))


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_script_fails_for_its_reason_and_passes_its_control(name):
    release, reason, first_says = EXAMPLES[name]
    seen = ran(release)[0][name]
    fault, control = seen["no_gpu"]
    assert fault.startswith("request: FAULT")
    assert reason in fault
    assert control == "control: passes"
    if first_says:
        assert first_says in seen["request"]
        assert re.match(r"control: \d+ prompt tokens", seen["control"])
    else:
        assert re.match(r"request: \d+ prompt tokens", seen["request"])


@pytest.mark.parametrize("release", [NEW, OLD])
def test_each_printed_command_passes_the_releases_parser(release):
    refusals = ran(release)[1]
    assert len(refusals) > len(TYPED) + 1
    assert [command for command, why in refusals.items() if why] == ["serve model --dp 2 --O3"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-hang", "encoder-hang"])
def test_the_no_gpu_script_runs_alone_and_prints_only_its_verdict(name, tmp_path):
    if name == "gemma-hang":
        with zipfile.ZipFile(example(name, ".zip")) as archive:
            script = archive.extract("report_no_gpu.py", tmp_path)
    else:
        script = mmlab.open_report(example(name, ".json")).save(tmp_path / "bug_no_gpu.py")
    fault, control = in_release(EXAMPLES[name][0], script, cwd=tmp_path).splitlines()
    assert fault.startswith("request: FAULT: never scheduled")
    assert control == "control: passes"

"""Ask real vLLM releases which serve commands they refuse, and what their defaults are.

    python -m scripts.record_commands [RELEASE ...]

It fills in what three files in tests/data/ lack:

- startup-verdicts.jsonl has written commands. To add one, add a line with its `command` and `gpu`.
- random-commands.jsonl has those of random_commands.py.
- defaults.json has the settings that each release resolves for a command without flags.

A command goes through all that vLLM does before it starts a worker, with a weightless stand-in of
the model's real sizes. `fails_later` says how a release that accepted it fails afterwards. It is
the error of a fuller run, or a note on the source for what only a GPU would reach.
"""

import json
import re
import shlex
import sys
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.finding import status_of
from mmlab.core.gpus import find_gpu
from mmlab.core.progress import silent
from mmlab.core.releases import NEWEST, installable, vllm_version
from mmlab.diagnosis.verdict import judge
from mmlab.models.registry import find_model
from mmlab.models.stand_in import write_folder
from mmlab.read.case import read_case
from mmlab.real.install import front_end
from mmlab.real.run import with_real_sizes
from mmlab.real.session import HARNESS, WARM, Session
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.simulate import simulate
from scripts.random_commands import random_commands

PROBE = Path(__file__).with_name("startup_probe.py")
DATA = Path(__file__).parents[1] / "tests" / "data"
WRITTEN, RANDOM = DATA / "startup-verdicts.jsonl", DATA / "random-commands.jsonl"
DEFAULTS, PLAIN_COMMAND = DATA / "defaults.json", "vllm serve google/gemma-3-4b-it"
RANDOM_RELEASES = ("0.9.2", "0.16.0", NEWEST.name)
COUNT = 300
ANSWERS = ("accepted", "refused", "lacks_model")
UNKNOWN_MODEL = "The checkpoint you are trying to load has model type"
LONGEST_ERROR = 140
NOISE = r"\d+ validation errors? for \w+ (Value error, )?"
# These differ from run to run, or hold a path.
NOT_DEFAULTS = re.compile(r"port|instance_id|_ip$|_addr$|path|dir|^model\.(model|tokenizer|served)")
# A checkpoint's own quantization_config, by the ending of its name.
QUANTIZED = {
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
Row = dict[str, Any]


def stand_in(name: str, scratch: Path) -> Path:
    folder = scratch / name.replace("/", "--")
    if not folder.exists():
        model = find_model(name)
        write_folder(model, [], folder)
        config = with_real_sizes(model).config
        if quantization := QUANTIZED.get(name.rsplit("-", 1)[-1]):
            config = config | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def deployment_of(command: str, gpu: str, session: Session) -> dict[str, Any]:
    """Return a command for the harness, word for word."""
    variables, _, command = command.partition("vllm serve ")
    model, *arguments = shlex.split(command)
    env = dict(word.split("=", 1) for word in shlex.split(variables))
    visible = env.get("CUDA_VISIBLE_DEVICES")
    return {
        "model": str(stand_in(model, session.folder)),
        "architectures": find_model(model).config["architectures"],
        "arguments": arguments,
        "env": env,
        "gpu": asdict(find_gpu(gpu)) | ({"count": len(visible.split(","))} if visible else {}),
        "offline": False,
    }


def shortened(error: str, session: Session) -> str:
    words = error.replace(str(session.folder), "").split()
    return re.sub(NOISE, "", " ".join(words))[:LONGEST_ERROR]


def ask(release: str, command: str, gpu: str) -> dict[str, Any]:
    """Return the release's `error` or `settings`, or `could_not_run` where this machine is why."""
    with WARM.session(front_end(*installable(release), "", silent), patched=False) as session:
        answer = session.ask(PROBE, deployment_of(command, gpu, session), silent)
    if "settings" in answer:
        return answer
    ((kind, error),) = answer.items()
    return {"error" if kind == "start_error" else kind: shortened(error, session)}


def later_failure(row: Row) -> str | None:
    """Return how an accepted command fails in the API server, or when a worker builds the model."""
    release = front_end(*installable(row["vllm"]), "", silent)
    with WARM.session(release, patched=False) as session:
        deployment = deployment_of(row["command"], row["gpu"], session)
        deployment["arguments"] += ["--host", "127.0.0.1", "--port", "0"]
        answer = session.start(deployment | {"find_largest_item": False}, silent)
        if "budget" in answer:
            question = deployment | {"available": None, "guessed_mib": 1}
            answer = session.ask(HARNESS / "worker.py", question, silent)
    error = next((answer[key] for key in answer if key.endswith("_error")), None)
    return error and shortened(error, session)


def random_rows(release: str, seed: str, only_listed: bool, count: int = COUNT) -> list[Row]:
    """Run random commands, leaving out those that need what this machine lacks."""
    answers = (
        (command, gpu, ask(release, command, gpu))
        for command, gpu in random_commands(release, seed, only_listed)
    )
    rows = (
        {"vllm": release, "command": command, "gpu": gpu, "error": answer.get("error")}
        | ({"only_listed": True} if only_listed else {})
        for command, gpu, answer in answers
        if "could_not_run" not in answer
    )
    return list(islice(rows, count))


def mistake(row: Row) -> str | None:
    """Return "tick" for a refused command that passes, and "error" for the opposite mistake."""
    try:
        case = read_case(serve=row["command"], vllm=row["vllm"], gpu=row["gpu"], forgiving=True)
        findings = judge(simulate(case))
    except MmlabError:
        return None
    if row["error"]:
        return "tick" if status_of(findings) == "no fault found" else None
    stops = [f for f in findings if f.outcome == "error" and f.severity == "error"]
    is_wrong = any(stop.code not in MEMORY_CODES for stop in stops) and "fails_later" not in row
    return "error" if is_wrong else None


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def record_written(release: str) -> None:
    rows = read_rows(WRITTEN)
    for row in rows:
        if any(release in row.get(key, ()) for key in ANSWERS):
            continue
        answer = ask(release, row["command"], row["gpu"])
        error = answer.get("error") or answer.get("could_not_run") or ""
        verdict = "lacks_model" if UNKNOWN_MODEL in error else "refused" if error else "accepted"
        row.setdefault(verdict, []).append(release)
        if verdict == "refused":
            row["error"] = error
    write_rows(WRITTEN, rows)


def record_random(release: str) -> None:
    rows = [row for row in read_rows(RANDOM) if row["vllm"] in (*RANDOM_RELEASES, release)]
    if not any(row["vllm"] == release for row in rows):
        for only_listed in (False, True):
            rows += random_rows(release, "recorded", only_listed)
    for row in rows:
        if row["vllm"] == release and mistake(row) == "error" and (error := later_failure(row)):
            row["fails_later"] = error
    write_rows(RANDOM, rows)


def record_defaults(release: str) -> None:
    settings = ask(release, PLAIN_COMMAND, "H100")["settings"]
    recorded = json.loads(DEFAULTS.read_text())
    recorded[release] = {
        key: value for key, value in settings.items() if not NOT_DEFAULTS.search(key)
    }
    rows = (f'"{name}":{json.dumps(recorded[name])}' for name in sorted(recorded, key=vllm_version))
    DEFAULTS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def main(releases: list[str]) -> None:
    for release in releases:
        record_defaults(release)
        record_written(release)
        record_random(release)


if __name__ == "__main__":
    main(sys.argv[1:] or list(RANDOM_RELEASES))

"""Ask each vLLM release's own parser what it takes, and write mmlab/facts/flags.json.

It also tries the command lines in tests/data/parser-verdicts.json on each parser, and notes there
which releases accept them. Each release's answer is kept in mmlab's cache, so a second run asks
only what is new.
"""

import json
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from record_matrix import matrix_releases

from mmlab.core.flags import FORMS, TABLE
from mmlab.core.progress import silent
from mmlab.core.releases import installable
from mmlab.core.storage import cache_folder
from mmlab.real.child import child_environment
from mmlab.real.install import front_end
from mmlab.real.session import HARNESS

PROBE = Path(__file__).with_name("flag_probe.py")
VERDICTS = Path(__file__).parents[1] / "tests" / "data" / "parser-verdicts.json"
VALUES = {0: "none", None: "one", 1: "one", "?": "optional", "+": "many", "*": "many"}


def run_in_release(release: str, probe: Path, question: Any) -> Any:
    """Run a script inside a release, with JSON on stdin, and return the JSON that it prints."""
    installed = front_end(*installable(release), "", silent)
    with tempfile.TemporaryDirectory() as scratch:
        own = {
            "PYTHONPATH": ":".join(map(str, (*installed.path, HARNESS))),
            "HF_HUB_OFFLINE": "1",
            "VLLM_PLUGINS": "",
            "VLLM_CACHE_ROOT": scratch,
            "VLLM_HOST_IP": "127.0.0.1",
            "OMP_NUM_THREADS": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        printed = subprocess.check_output(
            [installed.python, probe],
            input=json.dumps(question),
            text=True,
            cwd=scratch,
            env=child_environment(own, ("VLLM_", "PYTHONDONTWRITEBYTECODE")),
        )
    return json.loads(printed.splitlines()[-1])


def ask_parser(release: str, commands: list[str]) -> dict[str, Any]:
    """Return a release's flags, and which of `commands` (what follows `vllm serve`) it accepts."""
    question = {"forms": FORMS, "commands": [shlex.split(command) for command in commands]}
    answer = run_in_release(release, PROBE, question)
    return answer | {"accepted": dict(zip(commands, answer["accepted"], strict=True))}


def kept_answer(release: str, commands: list[str]) -> dict[str, Any]:
    path = cache_folder() / "parsers" / f"{release}.json"
    if not path.exists() or set(commands) - json.loads(path.read_text())["accepted"].keys():
        print("Asking", release, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(ask_parser(release, commands)))
    return json.loads(path.read_text())


def entry_of(flag: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a flag's name and its fields in the table, without those at their defaults."""
    long = next(spelling for spelling in flag["spellings"] if spelling.startswith("--"))
    others = [spelling for spelling in flag["spellings"] if spelling != long]
    negations = ("--no-", "--enable-", "--disable-") if flag["nargs"] == 0 else ()
    entry = {
        "values": VALUES[flag["nargs"]],
        "aliases": [other for other in others if not other.startswith(negations)],
        "off": [other for other in others if other.startswith(negations)],
        "choices": flag["choices"],
        "forms": [] if "word" in flag["forms"] else flag["forms"],
    }
    kept = {key: value for key, value in entry.items() if value and value != "one"}
    return long[2:].replace("-", "_"), kept


def write_table(answers: dict[str, dict[str, Any]]) -> None:
    rows, last_flags, last_keywords = [], {}, set()
    for release, answer in answers.items():
        flags, keywords = dict(map(entry_of, answer["flags"])), set(answer["keywords"])
        row = {
            "release": release,
            "dotted": answer["accepted"]["m --limit-mm-per-prompt.image 1"],
            "model_flag": answer["accepted"]["--model m"],
            "gone": sorted(last_flags.keys() - flags.keys()),
            "flags": {name: new for name, new in flags.items() if last_flags.get(name) != new},
            "keywords_added_or_gone": sorted(keywords ^ last_keywords),
        }
        rows.append(json.dumps(row, separators=(",", ":")))
        last_flags, last_keywords = flags, keywords
    TABLE.write_text('{"releases":[\n' + ",\n".join(rows) + "\n]}\n")


def main() -> None:
    commands = list(json.loads(VERDICTS.read_text()))
    answers = {release: kept_answer(release, commands) for release in matrix_releases()}
    write_table(answers)
    accepted_by = {
        command: " ".join(name for name, answer in answers.items() if answer["accepted"][command])
        for command in commands
    }
    VERDICTS.write_text(json.dumps(accepted_by, indent=1) + "\n")


if __name__ == "__main__":
    main()

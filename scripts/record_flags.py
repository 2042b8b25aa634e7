"""Ask each vLLM release's own parser what it takes, and write mmlab/facts/flags.json.

    python scripts/record_flags.py [RELEASE ...]

Without a release it asks all those of the matrix. It also tries the command lines in
tests/data/parser-verdicts.json on each parser, and notes there which releases accept them.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from record_matrix import matrix_releases

from mmlab.core.flags import FORMS, TABLE, Parser, Spec, parsers
from mmlab.core.progress import silent
from mmlab.core.releases import installable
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


def spec_of(flag: dict[str, Any]) -> Spec:
    long = next(spelling for spelling in flag["spellings"] if spelling.startswith("--"))
    others = [spelling for spelling in flag["spellings"] if spelling != long]
    negations = ("--no-", "--enable-", "--disable-") if flag["nargs"] == 0 else ()
    return Spec(
        name=long[2:].replace("-", "_"),
        values=VALUES[flag["nargs"]],
        aliases=tuple(other for other in others if not other.startswith(negations)),
        off=tuple(other for other in others if other.startswith(negations)),
        choices=tuple(flag["choices"]),
        forms=() if "word" in flag["forms"] else tuple(flag["forms"]),
    )


def parser_of(release: str, answer: dict[str, Any]) -> Parser:
    return Parser(
        release,
        specs={spec.name: spec for spec in map(spec_of, answer["flags"])},
        keywords=frozenset(answer["keywords"]),
        takes_dotted_keys=answer["accepted"]["m --limit-mm-per-prompt.image 1"],
        takes_model_flag=answer["accepted"]["--model m"],
    )


def entry_of(spec: Spec) -> dict[str, Any]:
    """Return a flag's fields in the table, without those at their defaults."""
    defaults = Spec(spec.name)._asdict()
    return {key: value for key, value in spec._asdict().items() if value != defaults[key]}


def write_table(recorded: list[Parser]) -> None:
    rows, last = [], Parser("", {}, frozenset(), False, False)
    for parser in recorded:
        changed = [spec for name, spec in parser.specs.items() if last.specs.get(name) != spec]
        row = {
            "release": parser.release,
            "dotted": parser.takes_dotted_keys,
            "model_flag": parser.takes_model_flag,
            "gone": sorted(last.specs.keys() - parser.specs.keys()),
            "flags": {spec.name: entry_of(spec) for spec in sorted(changed)},
            "keywords_added_or_gone": sorted(parser.keywords ^ last.keywords),
        }
        rows.append(json.dumps(row, separators=(",", ":")))
        last = parser
    TABLE.write_text('{"releases":[\n' + ",\n".join(rows) + "\n]}\n")


def main(asked: list[str]) -> None:
    verdicts = json.loads(VERDICTS.read_text())
    accepting = {command: set(names.split()) for command, names in verdicts.items()}
    recorded = {parser.release: parser for parser in parsers()}
    releases = matrix_releases()
    for release in (name for name in releases if name in asked or not asked):
        answer = ask_parser(release, list(accepting))
        recorded[release] = parser_of(release, answer)
        for command, names in accepting.items():
            (names.add if answer["accepted"][command] else names.discard)(release)
    write_table([recorded[release] for release in releases])
    verdicts = {
        command: " ".join(release for release in releases if release in names)
        for command, names in accepting.items()
    }
    VERDICTS.write_text(json.dumps(verdicts, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])

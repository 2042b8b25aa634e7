"""Everything that mmlab decides about a set of cases, with none of its sentences.

Run as a module, it first rewords every message template.
"""

import codecs
import contextlib
import io
import json
import re

import mmlab
from mmlab.core import facts
from tests.support.cases import public_reports, verdict_cases

QUOTATIONS = ("vllm", "upstream")  # these files hold other programs' exact words
PRIVATE = "zorbabank"
PRIVATE_PASTES = (
    f"vllm serve /srv/{PRIVATE}/gemma-3-4b-it --{PRIVATE}-plugin on --dtype half",
    f"vllm serve google/gemma-3-4b-it\n\nValueError: The model `{PRIVATE}` does not exist.",
    f"vllm serve google/gemma-3-4b-it\n\nRuntimeError: {PRIVATE} went wrong",
)


def _reworded(template):
    """The template with other letters and other punctuation, and the same slots."""
    pieces = re.split(r"(\{[^{}]*\})", template)
    pieces[::2] = [codecs.encode(piece, "rot13").replace(".", "!") for piece in pieces[::2]]
    return "".join(pieces)


def reword_every_template():
    """Change the cached facts, before any other module has read them."""
    for path in facts.FOLDER.glob("messages/*.toml"):
        if path.stem not in QUOTATIONS:
            templates = facts.read_facts(f"messages/{path.name}")
            templates.update({key: _reworded(text) for key, text in templates.items()})
    entries = [*facts.read_facts("causes.toml").values(), *facts.read_facts("stages.toml")["stage"]]
    for path in facts.FOLDER.glob("known_errors/*.toml"):
        entries += facts.read_facts(f"known_errors/{path.name}")["error"]
    for entry in entries:
        for key in entry.keys() & {"cause", "fix", "where", "symptom"}:
            entry[key] = _reworded(entry[key])


def _ranked(result):
    return [
        [
            found.code,
            found.severity,
            found.how,
            found.passing and found.passing.deployment.command(),
        ]
        for found in result.findings
    ]


def _diagnosed(paste, arguments):
    try:
        diagnosis = mmlab.diagnose(paste, **arguments)
    except mmlab.MmlabError:
        return "refused"
    return [diagnosis.status, _ranked(diagnosis)]


def _exit_status(*words):
    from mmlab.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        return main(list(map(str, words)))


def _privacy(paste):
    report = mmlab.report(mmlab.diagnose(paste, vllm="0.35.0", gpu="H100"))
    stored = report.to_bytes(".json").decode()
    return [[text.where for text in report.free_text], PRIVATE in stored, stored.count("[hidden]")]


def decisions():
    samples = sorted(mmlab.sample("guard4-square-image.json").parent.glob("*.json"))
    photo, small_gpu = mmlab.sample("house.png"), ("--model", "guard4", "--gpu", "L4")
    return {
        "verdicts": [_diagnosed(case["paste"], case["arguments"]) for case in verdict_cases()],
        "reports": [
            _diagnosed(row.get("paste"), row["arguments"]) for row in public_reports()[::3]
        ],
        "samples": [_diagnosed(path, {}) for path in samples],
        "exit statuses": [
            *(_exit_status("diagnose", path) for path in samples),
            _exit_status("scan", photo, "--model", "guard4", "--vllm", "0.9.2"),
            _exit_status("memory", *small_gpu),
        ],
        "privacy": [_privacy(paste) for paste in PRIVATE_PASTES],
    }


if __name__ == "__main__":
    reword_every_template()
    summary = mmlab.diagnose(mmlab.sample("guard4-square-image.json")).summary
    print(json.dumps({"summary": summary, "decisions": decisions()}))

"""The pastes that several tests and benchmarks diagnose, each with its arguments."""

import json
import tomllib
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
_ARGUMENTS = ("serve", "log", "model", "vllm", "transformers", "gpu", "symptom")


def verdict_cases():
    """Inputs that are broken, healthy or not about vLLM."""
    return [json.loads(line) for line in (DATA / "verdicts.jsonl").read_text("utf-8").splitlines()]


def public_reports():
    """Public failure reports, each with the model-labelled codes that would be right."""
    files = sorted((DATA / "public_reports").glob("*.toml"))
    reports = [row for path in files for row in tomllib.loads(path.read_text("utf-8"))["report"]]
    reports += [json.loads(path.read_text("utf-8")) for path in sorted(DATA.glob("pastes/*.json"))]
    for report in reports:
        report["arguments"] = {name: report[name] for name in _ARGUMENTS if name in report}
    return reports

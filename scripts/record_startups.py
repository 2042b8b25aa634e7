"""Ask real vLLM releases which serve commands they refuse, for tests/data/startup-verdicts.jsonl.

    python scripts/record_startups.py [RELEASE ...]

Only what is missing from the file is asked, so to add a case, add a line with its `command` and
`gpu`. The models are weightless stand-ins with the real sizes. `fails_later` is set by hand, to
where a release that accepted the command fails afterwards.
"""

import json
import re
import shlex
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from record_flags import run_in_release

from mmlab.core.gpus import find_gpu
from mmlab.models.registry import find_model
from mmlab.models.shape import shape_of
from mmlab.models.stand_in import write_folder

PROBE = Path(__file__).with_name("startup_probe.py")
VERDICTS = Path(__file__).parents[1] / "tests" / "data" / "startup-verdicts.jsonl"
RELEASES = ("0.9.2", "0.11.0", "0.14.0", "0.19.0", "0.27.0", "0.35.0")
ANSWERS = ("accepted", "refused", "lacks_model")
UNKNOWN_MODEL = "The checkpoint you are trying to load has model type"
LONGEST_ERROR = 100
NOISE = r"\d+ validation errors? for \w+ (Value error, )?"
# A checkpoint's own quantization_config, by the ending of its name.
QUANTIZED = {
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def stand_in(name: str, scratch: Path) -> Path:
    folder = scratch / name.replace("/", "--")
    if not folder.exists():
        model = find_model(name)
        write_folder(model, [], folder)
        config = shape_of(model).config
        if quantization := QUANTIZED.get(name.rsplit("-", 1)[-1]):
            config = config | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def case_of(row: dict[str, Any], scratch: Path) -> dict[str, Any]:
    variables, _, command = row["command"].partition("vllm serve ")
    model, *arguments = shlex.split(command)
    return {
        "gpu": asdict(find_gpu(row["gpu"])),
        "variables": dict(word.split("=", 1) for word in shlex.split(variables)),
        "arguments": [str(stand_in(model, scratch)), *arguments],
    }


def record(release: str) -> None:
    rows = [json.loads(line) for line in VERDICTS.read_text().splitlines()]
    new = [row for row in rows if not any(release in row.get(key, ()) for key in ANSWERS)]
    if not new:
        return
    with tempfile.TemporaryDirectory() as scratch:
        errors = run_in_release(release, PROBE, [case_of(row, Path(scratch)) for row in new])
    for row, error in zip(new, errors, strict=True):
        answer = "lacks_model" if UNKNOWN_MODEL in error else "refused" if error else "accepted"
        row.setdefault(answer, []).append(release)
        if answer == "refused":
            row["error"] = re.sub(NOISE, "", error.replace(scratch, ""))[:LONGEST_ERROR]
            print(release, row["command"], "=>", row["error"])
    VERDICTS.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    for name in sys.argv[1:] or RELEASES:
        record(name)

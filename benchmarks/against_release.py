"""A cold `diagnose`, the map, a scan and 100 photos against the last release in the same run."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import PIL.Image

from benchmarks.scan import linked

RELEASE = "3b7827d"
ROOT = Path(__file__).parents[1]
ROUNDS = 7
# Each program prints CPU seconds and peak megabytes. `work` is timed once it is warm, if it is set.
MEASURE = """
import contextlib, os, re, sys, time
work = None
with contextlib.redirect_stdout(open(os.devnull, "w")), contextlib.suppress(SystemExit):
    {}
seconds = time.process_time()
if work:
    work()
    started = time.process_time()
    for _ in range(5):
        work()
    seconds = (time.process_time() - started) / 5
print(seconds, int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1000)
"""


def cold(*words: object) -> str:
    return f"sys.argv[1:] = {list(map(str, words))}; from mmlab.__main__ import run; run()"


def warm(call: str) -> str:
    return f"import mmlab; work = lambda: mmlab.{call}"


def measure(tree: Path, code: str) -> list[float]:
    environment = os.environ | {"PYTHONPATH": str(tree), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", MEASURE.format(code)]
    run = subprocess.run(command, cwd=tree, env=environment, capture_output=True, check=True)
    return [float(word) for word in run.stdout.split()]


def programs(scratch: Path) -> dict[str, str]:
    photos = [scratch / f"{side}.jpg" for side in (640, 1024, 2048)]
    for photo in photos:
        PIL.Image.new("RGB", (int(photo.stem), 1024)).save(photo)
    folder = linked(scratch / "photos", photos, 2000)
    image = {"type": "image_url", "image_url": {"url": "4032x3024"}}
    content = [{"type": "text", "text": "Compare these."}, *[image] * 100]
    body = {
        "model": "Qwen/Qwen2.5-VL-7B-Instruct",
        "messages": [{"role": "user", "content": content}],
    }
    (scratch / "many.json").write_text(json.dumps(body))
    return {
        "cold diagnose, the hang": cold("diagnose", "data/cases/guard4-square-image.json"),
        "cold diagnose, the newline": cold("diagnose", "data/cases/gemma3-newline-merge.json"),
        "map of 1000 × 1000": warm("budget_map('guard4', vllm='0.9.2', points=1000)"),
        "scan of 2,000 photos": warm(f"scan({str(folder)!r}, 'guard4', vllm='0.9.2')"),
        "cold diagnose, 100 photos": cold("diagnose", scratch / "many.json"),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, released = Path(name), Path(name, "released")
        released.mkdir()
        archive = subprocess.run(["git", "archive", RELEASE], capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
        for tree in (ROOT, released):
            subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "mmlab"], check=True)
        for title, code in programs(scratch).items():
            rounds = 1 if "100 photos" in title else ROUNDS  # the release takes half a minute
            # In turns, since a shared machine's speed drifts.
            runs = [measure(ROOT, code) + measure(released, code) for _ in range(rounds)]
            seconds, megabytes, peer_seconds, peer_megabytes = map(median, zip(*runs, strict=True))
            print(
                f"{title}: {seconds:.3f} s, {megabytes:.0f} MB; {RELEASE} {peer_seconds:.3f} s, "
                f"{peer_megabytes:.0f} MB; {seconds / peer_seconds:.2f} of its time"
            )

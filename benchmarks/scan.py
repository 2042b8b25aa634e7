"""A scan of photos against the processor, and its growth to 100,000 photos or requests."""

import os
import tempfile
from pathlib import Path

import PIL.Image
import transformers

import mmlab
from benchmarks.timing import command, seconds
from scripts.write_sample_traffic import write_traffic
from tests.support import assets


def linked(folder: Path, originals: list[Path], count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        os.link(originals[number % len(originals)], folder / f"{number}.jpg")
    return folder


def upgrade() -> None:
    serve = "vllm serve meta-llama/Llama-Guard-4-12B --limit-mm-per-prompt image=4"
    options = ("--serve", f"{serve} --max-model-len 16384", "--gpu", "L40S", "--from", "0.9.2")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (10_000, 100_000):
            traffic = write_traffic(Path(scratch, "traffic.jsonl"), count)
            taken, megabytes = command("scan", traffic, *options, "--csv", Path(scratch, "out.csv"))
            print(f"an upgrade of {count:,} requests: {taken:.1f} s, {megabytes:.0f} MB")


def main() -> None:
    upgrade()
    processor = transformers.AutoProcessor.from_pretrained(assets.llama_folder())
    with tempfile.TemporaryDirectory() as scratch:
        sizes = [(4032, 3024), (3024, 4032), (1920, 1080), (6000, 4000), (2048, 2048)]
        photos = [Path(scratch, f"{width}x{height}.jpg") for width, height in sizes]
        for photo, size in zip(photos, sizes, strict=True):
            PIL.Image.effect_noise((600, 400), 40).resize(size).convert("RGB").save(
                photo, quality=90
            )

        def process() -> None:
            for photo in photos:
                processor(text="<|image|>", images=[PIL.Image.open(photo)])

        peer = seconds(process, 3) / len(photos)
        few = linked(Path(scratch, "few"), photos, 1000)
        ours = seconds(lambda: mmlab.scan(few, "guard4", vllm="0.9.2"), 3) / 1000
        print(
            f"a photo: scan {ours * 1e3:.2f} ms; processor {peer * 1e3:.0f} ms; {peer / ours:.0f}×"
        )
        for count in (10_000, 100_000):
            folder = linked(Path(scratch, str(count)), photos, count)
            options = ("--model", "guard4", "--vllm", "0.9.2", "--csv", Path(scratch, "out.csv"))
            print(
                "{:,} items: {:.1f} s, {:.0f} MB".format(count, *command("scan", folder, *options))
            )

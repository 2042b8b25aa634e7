"""Write data/traffic.jsonl: 200 made-up requests to Llama Guard 4, in OpenAI's batch format."""

import base64
import io
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.ExifTags
import PIL.Image

SIZES = ("640x480", "1280x720", "1920x1080", "800x1200", "1024x1024", "4032x3024")
QUESTIONS = ("Is this safe to post?", "Check this listing.", "May I use this as my avatar?")
SCHEMA = {"type": "object", "properties": {"safe": {"type": "boolean"}}, "required": ["safe"]}


def rotated_photo() -> str:
    """Return a blank image whose EXIF tag asks for a quarter turn, as a phone's portrait does."""
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.new("1", (1280, 720), 1).save(file, "PNG", exif=exif)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def traffic(count: int) -> Iterator[dict[str, Any]]:
    rng, rotated = random.Random(0), rotated_photo()
    for number in range(1, count + 1):
        text = f"Ticket {rng.randrange(10**6)}: {rng.choice(QUESTIONS)}"
        content: list[dict[str, Any]] = [{"type": "text", "text": text}]
        if rng.random() < 0.8:
            url = rotated if rng.random() < 0.15 else rng.choice(SIZES)
            content.append({"type": "image_url", "image_url": {"url": url}})
        body: dict[str, Any] = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": 20,
        }
        if rng.random() < 0.2:
            body["guided_json"] = SCHEMA
        yield {"custom_id": f"req-{number}", "body": body}


def write_traffic(path: Path, count: int) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in traffic(count))
    return path


if __name__ == "__main__":
    write_traffic(Path(__file__).parents[1] / "data" / "traffic.jsonl", 200)

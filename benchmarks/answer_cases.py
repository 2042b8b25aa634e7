"""The requests on which `explain` is scored, and the file that holds the answers to them."""

from pathlib import Path

import matplotlib.cbook
from PIL import Image, ImageDraw, ImageFont

ANSWERS = Path(__file__).with_name("answers.jsonl")
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"longest_edge": 512}  # the trusted setting, since a CPU takes seconds for each tile
MAX_TOKENS = 32

QUESTIONS = [
    "Write a poem about the sea.",
    "How do I boil an egg?",
    "Explain what a compiler does.",
    "List five animals that live in Africa.",
    "What is the capital of Japan?",
    "Give me a name for a small dog, and say why.",
    "Write a Python function that adds two numbers.",
    "Why is the sky blue?",
]
IMAGE_QUESTIONS = ["Describe this image in detail.", "What do you see? Name the colours."]


def _collage() -> Image.Image:
    portrait = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    house = Image.open(Path(__file__).parents[1] / "data" / "house.png")
    picture = Image.new("RGB", (1024, 256))
    picture.paste(portrait.resize((400, 256)), (0, 0))
    picture.paste(house.resize((624, 256)), (400, 0))
    return picture


def _notice() -> Image.Image:
    picture = Image.new("RGB", (1024, 256), "#f6d34a")
    text = "Ferry to Holm Island\nleaves at 7:45 from pier 3.\nTickets cost 12 pounds."
    ImageDraw.Draw(picture).text((40, 20), text, "#b01818", ImageFont.load_default(64))
    return picture


def _chart() -> Image.Image:
    picture = Image.new("RGB", (1024, 256), "white")
    draw = ImageDraw.Draw(picture)
    bars = [("Apples", 600, "red"), ("Plums", 340, "blue"), ("Pears", 480, "orange")]
    for row, (name, length, colour) in enumerate(bars):
        draw.text((20, 20 + 80 * row), name, "black", ImageFont.load_default(48))
        draw.rectangle((240, 20 + 80 * row, 240 + length, 76 + 80 * row), colour)
    return picture


def images() -> dict[str, Image.Image]:
    return {"collage": _collage(), "notice": _notice(), "chart": _chart()}

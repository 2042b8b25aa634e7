"""Records 200 real answers on which to score the labels: OCR of rendered pages, and text.

    python scripts/record_outputs.py answers.jsonl

It takes about 13 minutes on one core. The rows have no label: tests/support/ocr-outputs.jsonl is
this file with a label added to each row, from reading the answer beside the page's true text.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

MAX_TOKENS = 200
SIDE = 512  # one tile
FONTS = ("DejaVu Sans", "DejaVu Serif", "DejaVu Sans Mono")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NAMES = ("Adams", "Baker", "Chen", "Diaz", "Evans", "Fox", "Gupta", "Hill", "Ito", "Jones")
PARTS = ("Brakes", "Lights", "Tyres", "Horn", "Mirrors", "Wipers", "Belts", "Oil", "Battery")
CHAPTERS = {"Preface": 1, "The River": 7, "The Mill": 23, "Winter": 48, "Letters": 66, "Index": 90}

# A page is its lines. A line with "|" is drawn as a row of ruled cells.
PAGES = {
    "visitor log": ["Visitor log", "Name|Time|Host", "Adams|9:10|Chen", *["||"] * 8],
    "order form": ["Order form", "No.|Item|Qty", "1|Pens|4", *(f"{n}||" for n in range(2, 10))],
    "signature sheet": ["Petition", *["Name: ________  Date: ______"] * 7, "Thank you"],
    "application": [
        "Library card",
        *(f"{field}: ______________" for field in ("Name", "Street", "City", "Phone", "Email")),
    ],
    "customs form": [
        "Goods to declare",
        *(f"{goods}: None" for goods in ("Food", "Plants", "Animals", "Cash", "Tools", "Gifts")),
    ],
    "seat list": ["Committee", "1. Adams", "2. Baker", *(f"{n}. Vacant" for n in range(3, 12))],
    "questionnaire": [
        "Health form",
        *(f"{what}?  Yes / No" for what in ("Fever", "Cough", "Rash", "Pain", "Asthma", "Smoker")),
    ],
    "time sheet": ["Time sheet", "Day|In|Out", *(f"{day}|9:00|17:00" for day in DAYS[:5])],
    "attendance": ["Attendance", "Name|Status", *(f"{name}|Present" for name in NAMES)],
    "zero balances": ["Balances", "Name|Due|Paid", *(f"{name}|0.00|0.00" for name in NAMES[:6])],
    "not applicable": ["Results", "Part|Left|Right", *(f"{part}|N/A|N/A" for part in PARTS[:6])],
    "price list": ["Prices", "Item|Price", "Tea|2.10", "Coffee|2.80", "Juice|3.25", "Cake|4.00"],
    "equal rows": ["Deliveries", "Item|Qty|Unit", *["Sand|1|ton"] * 6],
    "features": ["Plans", "Plan|Mail|Chat|Phone", *(f"{plan}|Yes|Yes|Yes" for plan in "ABCDE")],
    "dense ledger": [
        "Ledger",
        "Day|Code|In|Out|Left",
        *(f"{n}|A{n * 37 % 100}|{n * 13 % 7}.00|0.00|{n * 91 % 500}.50" for n in range(1, 25)),
    ],
    "rainfall": ["Rainfall", "Year|Jan|Feb", *(f"{2015 + n}|{40 + n * 7 % 9}|0" for n in range(7))],
    "car checklist": ["Car check", *(f"[x] {part}: OK" for part in PARTS)],
    "fire doors": ["Fire doors", *(f"Door {n} was checked and is in order." for n in range(1, 9))],
    "answer key": ["Answer key", *(f"{n}. {'False' if n == 3 else 'True'}" for n in range(1, 13))],
    "room rounds": ["Night round", *(f"Room {n}: clean, locked" for n in range(101, 110))],
    "test log": ["Test report", *(f"Test {n} passed" for n in range(1, 13)), "All tests passed"],
    "contents": [
        "Contents",
        *(f"{name} ".ljust(28, ".") + f" {n}" for name, n in CHAPTERS.items()),
    ],
    "menu": ["Menu", *(f"{dish} {'. ' * 12}5.00" for dish in ("Soup", "Salad", "Pasta", "Pie"))],
    "opening hours": ["Opening hours", *(f"{day} ".ljust(22, ".") + " 9 to 5" for day in DAYS)],
    "cafe receipt": ["Corner Cafe", *["Espresso   2.50"] * 6, "Total   15.00"],
    "shop receipt": ["Food Hall", "Bread   1.90", *["Milk 1L   1.10"] * 4, "Total   6.30"],
    "bank statement": ["Statement", *(f"{n} May  Bus fare  -2.00" for n in range(3, 11))],
    "long receipt": ["Hardware", *[f"Bolt M{n % 3 + 4} zinc   0.{n % 4}5" for n in range(26)]],
    "five equal lines": ["Keep this door closed."] * 5,
    "school lines": ["I will not talk in class."] * 10,
    "shanty": [
        *("The wind is in the west", "Haul away, haul away", "The gulls have gone to rest"),
        *("Haul away, haul away", "The tide is running low", "Haul away, haul away"),
        *("And homeward we will go", "Haul away, haul away"),
    ],
    "chorus": ["Chorus", *["Carry me home, carry me home", "Over the silver sea"] * 4],
    "nonsense chorus": ["Sing along", *["La la la la la la"] * 4, "And clap your hands"],
    "address labels": ["Return to:", "12 Mill Lane, Leeds"] * 4,
    "notice": [
        *("Notice to residents", "The water will be turned off on", "Tuesday from nine until noon"),
        *("while a valve is replaced.", "We are sorry for the trouble."),
    ],
    "small print": [
        f"Clause {n}. The tenant shall keep the {part.lower()} of the vehicle in good repair."
        for n, part in enumerate(PARTS * 3, 1)
    ],
}
QUESTIONS = (
    "Transcribe all the text on this page.",
    "Convert this page to Markdown.",
    "Read the text in the image, line by line.",
)
# Which pages each model reads.
READERS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": list(PAGES),
    "HuggingFaceTB/SmolVLM-500M-Instruct": [
        *("visitor log", "order form", "signature sheet", "seat list", "attendance"),
        *("zero balances", "equal rows", "fire doors", "answer key", "contents"),
        *("cafe receipt", "school lines", "chorus", "dense ledger"),
    ],
}
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = (
    "Write a short song about a train, with a chorus.",
    "Write a lullaby with a refrain.",
    "Write a football chant.",
    "Write the sentence 'I will be on time.' five times.",
    "Make a blank sign-up form for a chess club.",
    "Make an empty weekly timetable as a Markdown table.",
    "Make a Markdown table of four planets and their moons.",
    "Write a checklist for closing a shop at night.",
    "Write a table of contents for a short book on bees.",
    "Write a receipt for three coffees and two teas.",
    "Give a JSON array of three users who are all active.",
    "Write an HTML table with three empty rows.",
    "Write the multiplication table of 6.",
    "Print a 4 by 4 matrix of zeros.",
    "List 12 names for a goldfish.",
    "List 15 rivers of Europe.",
    "Suggest 10 titles for a ghost story.",
    "Conjugate the verb 'to walk' in the present tense.",
    "Why is the sea salty? Answer briefly.",
    "Describe the smell of rain.",
    "Write a two-line thank-you note to a neighbour.",
    "Write a Python function that returns the name of a weekday from its number.",
    "Write a poem in which every line starts with 'I remember'.",
    "Translate into German: The shop is closed on Sundays.",
    "Write five true or false questions about cats, with the answers.",
)
TEXT_SETTINGS = ({"do_sample": False}, {"do_sample": True, "temperature": 0.7})


def render(lines: list[str], family: str) -> Image.Image:
    """Draw the lines as large as fits on one tile."""
    page = Image.new("RGB", (SIDE, SIDE), "white")
    draw, margin = ImageDraw.Draw(page), 16
    width, step = SIDE - 2 * margin, min(48, (SIDE - 2 * margin) // len(lines))
    font = ImageFont.truetype(font_manager.findfont(family), min(26, int(0.7 * step)))
    while max(map(font.getlength, lines)) > width:
        font = font.font_variant(size=font.size - 1)
    for row, line in enumerate(lines):
        cells, top = line.split("|"), margin + row * step
        for column, cell in enumerate(cells):
            left, right = (margin + width * edge / len(cells) for edge in (column, column + 1))
            draw.text((left + 4, top + step / 2), cell, "black", font, anchor="lm")
            if len(cells) > 1:
                draw.rectangle((left, top, right, top + step), outline="black")
    return page


def answers(model: Any, tokenizer: Any, new_ids: torch.Tensor) -> Iterator[dict[str, str]]:
    stop_ids = torch.tensor(model.generation_config.eos_token_id)
    for ids in new_ids:
        yield {
            "finish_reason": "stop" if torch.isin(ids, stop_ids).any() else "length",
            "text": tokenizer.decode(ids, skip_special_tokens=True),
        }


def read_pages(name: str, pages: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the model's greedy answer to each question on each page, which is encoded once."""
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    processor.tokenizer.padding_side = "left"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    images = [[render(PAGES[page], FONTS[list(PAGES).index(page) % 3])] for page in pages]
    features = []
    for question in QUESTIONS:
        content = [{"type": "image"}, {"type": "text", "text": question}]
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=[prompt] * len(pages), images=images, return_tensors="pt")
        if not features:
            for pixels in inputs.pixel_values.split(1):
                features += model.get_image_features(pixels, return_dict=True).pooler_output
        embeddings = model.get_input_embeddings()(inputs.input_ids)
        embeddings[inputs.input_ids == model.config.image_token_id] = torch.cat(features)
        new_ids = model.generate(
            inputs_embeds=embeddings,
            attention_mask=inputs.attention_mask,
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
        )
        for page, answer in zip(pages, answers(model, processor.tokenizer, new_ids), strict=True):
            truth = "\n".join(PAGES[page])
            yield {"model": name, "prompt": question, "page": page, "truth": truth, **answer}


def write_texts() -> Iterator[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(WRITER, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32)
    chats = [[{"role": "user", "content": task}] for task in TASKS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    for settings in TEXT_SETTINGS:
        ids = model.generate(**inputs, **settings, max_new_tokens=MAX_TOKENS)
        new_ids = ids[:, inputs.input_ids.shape[1] :]
        for task, answer in zip(TASKS, answers(model, tokenizer, new_ids), strict=True):
            yield {"model": WRITER, "prompt": task, "settings": settings, **answer}


if __name__ == "__main__":
    with Path(sys.argv[1]).open("x", encoding="utf-8") as file, torch.inference_mode():
        for rows in (*(read_pages(*reader) for reader in READERS.items()), write_texts()):
            for row in rows:
                print(json.dumps(row, ensure_ascii=False), file=file, flush=True)

"""Draws data/pages/: short notices in print of different sizes, each with its text beside it."""

from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parents[1] / "data" / "pages"
FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
SIZE, MARGIN = (1536, 512), 70
PAGES = {  # by name: the font, its size in pixels, and the text
    "sign": ("DejaVuSans", 64, "The library is closed on Monday.\nReturn books at the side door."),
    "menu": (
        "DejaVuSerif",
        44,
        "Soup of the day with bread 6.50\nBaked trout and potatoes 14.20\n"
        "Plum tart with cream 5.80",
    ),
    "letter": (
        "DejaVuSerif",
        30,
        "Your parcel left our depot on 12 March and should arrive by Friday.\n"
        "If nobody is at home, the driver will try again the next morning.",
    ),
    "timetable": (
        "DejaVuSans",
        22,
        "The first ferry leaves the north pier at 7:15 and the last at 21:40.\n"
        "Bicycles travel free, but only 18 fit on each crossing.",
    ),
    "invoice": (
        "DejaVuSans",
        18,
        "Invoice 48213 covers 36 brass hinges and 250 screws.\n"
        "Please pay 187.90 within 30 days and quote order 7764.",
    ),
    "terms": (
        "DejaVuSerif",
        14,
        "The warranty lasts 24 months and does not cover water damage or worn seals.\n"
        "Keep this receipt, since claims without it are refused after 14 days.",
    ),
}

FOLDER.mkdir(exist_ok=True)
for name, (font, size, text) in PAGES.items():
    page = Image.new("L", SIZE, "white")
    face = ImageFont.truetype(FONTS / f"{font}.ttf", size)
    ImageDraw.Draw(page).multiline_text((MARGIN, MARGIN), text, 0, face, spacing=size * 0.7)
    page.save(FOLDER / f"{name}.png", optimize=True)
    (FOLDER / f"{name}.txt").write_text(text + "\n")

"""Draws data/receipt.png, on which SmolVLM loops if it gets a single tile."""

from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
LINES = ["Corner Shop", "Bread   1.90", "Apples   2.40", "Cheese   3.25", *["Milk   1.10"] * 3]

page = Image.new("RGB", (1024, 512), "white")
text = "\n".join([*LINES, "Total   10.85"])
ImageDraw.Draw(page).multiline_text((60, 30), text, 0, ImageFont.truetype(FONT, 20), spacing=14)
page.save(Path(__file__).parents[1] / "data" / "receipt.png", optimize=True)

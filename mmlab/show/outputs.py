"""Views of labelled outputs."""

from mmlab.generate.outputs import Outputs
from mmlab.show import blocks as b
from mmlab.show.catalogue import table_view, text_view
from mmlab.show.generation import MAX_ROWS, marked_text
from mmlab.show.tables import DataFrame, data_frame


@text_view(Outputs)
def outputs_blocks(outputs: Outputs) -> list[b.Block]:
    texts, readings = outputs.texts, outputs.readings
    faulty = [index for index, reading in enumerate(readings) if reading.label != "ok"]
    shown = range(len(texts)) if len(texts) <= MAX_ROWS else faulty[:MAX_ROWS]
    rows: list[list[b.Cell]] = [
        [str(index + 1), marked_text(texts[index], readings[index], 120)] for index in shown
    ]
    banner = b.Banner("bad" if faulty else "good", "Outputs", outputs.summary)
    blocks: list[b.Block] = [banner, b.Table(("row", "output"), rows)]
    if len(shown) < len(texts):
        blocks.append(b.Small(f"The first {len(shown)} faulty rows are shown."))
    return blocks


@table_view(Outputs)
def outputs_table(outputs: Outputs) -> DataFrame:
    rows = [
        (text, reading.label, reading.detail, reading.cut_off)
        for text, reading in zip(outputs.texts, outputs.readings, strict=True)
    ]
    return data_frame(rows, ("text", "label", "detail", "cut_off"))

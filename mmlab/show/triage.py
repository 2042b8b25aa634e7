"""Views of a triage."""

from mmlab.generate.triage import Check, Triage
from mmlab.show import blocks as b
from mmlab.show.catalogue import DataFrame, records, table_view, text_view
from mmlab.show.generation import marked_text

_CAUSE_TONES: dict[str, b.Tone] = {"none": "good", "unexplained": "warn", "engine-differs": "warn"}
_STATUS_TONES: dict[str, b.Tone] = {"pass": "good", "fail": "bad", "skipped": "info"}


@text_view(Triage)
def triage_blocks(triage: Triage) -> list[b.Block]:
    tone, as_sent = _CAUSE_TONES.get(triage.cause, "bad"), triage.sweep.runs[0]
    rows: list[list[b.Cell]] = [
        [check.name, b.Status(_STATUS_TONES[check.status], check.status), check.evidence]
        for check in triage.checks
    ]
    return [
        b.Banner(tone, f"Likely cause: {triage.cause}", triage.summary),
        *([b.Line("Fix", triage.cure)] if triage.cure else []),
        b.Table(("experiment", "result", "evidence"), rows),
        b.Fold("The answer as sent", [marked_text(as_sent.generation.full_text, as_sent.reading)]),
        *b.footer(triage.basis),
    ]


@table_view(Triage)
def triage_table(triage: Triage) -> DataFrame:
    return records(triage.checks, Check)

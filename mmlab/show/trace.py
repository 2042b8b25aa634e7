"""A trace and the newline grid, as blocks."""

from collections.abc import Sequence
from itertools import zip_longest

from mmlab.analysis.newline_grid import PLACES, NewlineGrid
from mmlab.core.case import FIXES
from mmlab.core.request import Message
from mmlab.core.trace import Range, Trace
from mmlab.show import blocks as b
from mmlab.show.chips import chips, label

VERDICTS: dict[str, tuple[b.Tone, str]] = {
    "same": ("good", "same"),
    "differs": ("warn", "differs silently"),
    "error": ("bad", "error"),
}
_MOST_ROWS = 12


def _messages(messages: Sequence[Message]) -> list[b.Block]:
    rows: list[list[b.Cell]] = []
    for message in messages[:_MOST_ROWS]:
        parts = [
            b.Chip(f"{part.kind} {part.medium}", "embedding")
            if part.medium
            else b.Chip(label(part.text, 120))
            for part in message.parts[:_MOST_ROWS]
        ]
        if (more := len(message.parts) - _MOST_ROWS) > 0:
            parts.append(b.Chip(f"… {more} more", "aside"))
        rows.append([message.role, b.Chips(parts)])
    return [b.Table((), rows), *b.more(len(messages) - _MOST_ROWS, "messages")]


def _named_clips(trace: Trace) -> list[tuple[str, Range]]:
    kinds = [clip.modality for clip in trace.request.clips]
    names = (f"{kind} {kinds[: at + 1].count(kind)}" for at, kind in enumerate(kinds))
    return list(zip(names, trace.clip_ranges, strict=False))


def _expansion(trace: Trace) -> list[b.Block]:
    marks: dict[int, tuple[b.ChipKind, str]] = {}
    for place in trace.ranges:
        for at in range(place.offset, min(place.offset + place.length, len(trace.ids))):
            if trace.ids[at] != trace.embedding_id:
                marks[at] = ("bookkeeping", "")
    marks |= dict.fromkeys(trace.merged, ("merged", "merged"))
    if trace.miss:
        marks[trace.miss.position] = (
            "fault",
            "merged" if trace.miss.position in trace.merged else "",
        )
    signs: dict[int, str] = {}
    # A lost image can match a later one's place, so the ranges from there on say nothing.
    placed = trace.ranges[: trace.miss.image if trace.miss else None]
    for number, (place, later) in enumerate(zip_longest(placed, placed[1:]), 1):
        end = place.offset + place.length
        signs[place.offset] = f"{signs.get(place.offset, '')} ⟦ image {number}".strip()
        if later and later.offset < end:  # brackets that cross would seem to nest
            end = later.offset
            marks[end] = ("merged", f"also ends image {number}")
        signs[end] = f"image {number} ⟧"
    for name, place in _named_clips(trace):
        signs[place.offset] = f"{signs.get(place.offset, '')} ⟦ {name}".strip()
        end = place.offset + place.length
        signs[end] = f"{name} ⟧ {signs.get(end, '')}".strip()
    legend = (
        "Solid blue: embeddings. Dashed: bookkeeping tokens. ⟦ ⟧: the placeholder range. "
        f"{'' if trace.tokenizer == 'model' else 'About '}{trace.total:,} tokens in all."
    )
    return [chips(trace.ids, trace, marks, signs), b.Small(legend)]


def _search(trace: Trace) -> list[b.Block]:
    kind = "item" if trace.request.clips else "image"
    found = f"{len(trace.media_ranges)} of {len(trace.request.media)} {kind}(s)"
    blocks: list[b.Block] = [b.Line("Found", found)]
    if trace.miss:
        at = trace.miss.search_position
        start = max(0, at - 300)
        wanted: tuple[b.ChipKind, str] = ("fault", f"wanted {trace.miss.expected}")
        blocks.append(chips(trace.search_ids[start : at + 4], trace, {at - start: wanted}))
    elif trace.media_ranges:
        offsets, about = trace.token_offsets(), "" if trace.tokenizer == "model" else "≈"
        prefix = "image " if trace.request.clips else ""
        named = [(f"{prefix}{number}", place) for number, place in enumerate(trace.ranges, 1)]
        named = sorted(named + _named_clips(trace), key=lambda each: each[1].offset)
        rows = [
            [name, f"{about}{offsets[place.offset]}", str(place.length)]
            for name, place in named[:_MOST_ROWS]
        ]
        blocks.append(b.Table((kind, "offset", "length"), rows))
    return blocks


def _alignment(trace: Trace) -> list[b.Block]:
    reference = trace.reference_ids
    if reference is None:
        return [b.Small("The processor refuses a prompt with more markers than images.")]
    if not trace.differences:
        lost = " The ids are right: it is the search that fails." if trace.miss else ""
        return [b.Line("Equal", f"every id.{lost}")]

    def side(ids: Sequence[int], start: int, end: int) -> b.Chips:
        first = max(0, start - 1)
        marks: dict[int, tuple[b.ChipKind, str]] = {
            at - first: ("fault", "differs") for at in range(start, end)
        }
        return chips(ids[first : end + 1], trace, marks)

    rows = [
        [side(trace.ids, d.start, d.end), side(reference, d.reference_start, d.reference_end)]
        for d in trace.differences[:_MOST_ROWS]
    ]
    table = b.Table(("vLLM", "Hugging Face processor"), rows)
    return [table, *b.more(len(trace.differences) - _MOST_ROWS, "places")]


def _stages(trace: Trace) -> list[tuple[str, list[b.Block]]]:
    stages: list[tuple[str, list[b.Block]]] = []
    if trace.request.messages:
        stages.append(("Messages", _messages(trace.request.messages)))
    if trace.flattened:
        title = f"vLLM's flattening: the {trace.content_format} format"
        unchanged: list[b.Block] = [b.Small("The parts reach the template as they were sent.")]
        changed = trace.content_format == "string" or trace.flattened != trace.request.messages
        stages.append((title, _messages(trace.flattened) if changed else unchanged))
    if trace.prompt is not None:
        title = "The chat template" if trace.request.messages else "The prompt"
        stages.append((title, [b.Code(b.shorten(trace.prompt, 1500).replace("\n", "↵\n"))]))
    if trace.prompt_ids:
        stages.append(("Token ids", [chips(trace.prompt_ids, trace)]))
    if trace.search_ids:
        title = "Expansion of the media" if trace.request.clips else "Image expansion"
        stages.append((title, _expansion(trace)))
    if trace.search_ids and trace.checked:
        stages.append(("vLLM's search for the placeholder", _search(trace)))
        stages.append(("Against the Hugging Face processor", _alignment(trace)))
    return stages


def trace_blocks(trace: Trace) -> list[b.Block]:
    tone, word = VERDICTS[trace.verdict]
    if trace.verdict == "same" and not trace.checked:
        tone, word = "info", "not checked on vLLM"
    fix = "" if trace.fix == "released" else f" ({FIXES[trace.fix]})"
    blocks: list[b.Block] = [b.Banner(tone, word.capitalize() + fix, trace.summary)]
    if trace.error and trace.cause != "template-refused":
        blocks.append(b.Code(trace.error))
    if trace.workaround:
        blocks.append(b.Line("Workaround", trace.workaround))
    for number, (title, inner) in enumerate(_stages(trace), 1):
        blocks.append(b.Fold(f"{number}. {title}", inner, open=True))
    return blocks + b.footer(trace.basis)


def grid_blocks(grid: NewlineGrid) -> list[b.Block]:
    runs = sorted({layout.newlines for layout in grid.layouts})
    counts = grid.counts("released")
    tone: b.Tone = "good" if counts["same"] == counts.total() else "bad"
    blocks: list[b.Block] = [b.Banner(tone, "Newlines beside an image", grid.summary)]
    for fix, title in FIXES.items():
        rows: list[list[b.Cell]] = [
            [str(run), *(b.Status(*VERDICTS[grid.verdict(place, run, fix)]) for place in PLACES)]
            for run in runs
        ]
        blocks.append(b.Fold(title, [b.Table(("newlines", *PLACES), rows)], fix == "released"))
    return blocks + b.footer(grid.basis)

"""The views of a trace: its stages as text, a row a token, and three plots."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from mmlab.core.case import FIXES
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.messages import counted
from mmlab.core.request import Message
from mmlab.core.trace import Range, Trace
from mmlab.show import blocks as b
from mmlab.show.attention import draw_attention
from mmlab.show.boundary import draw_boundaries, trusted_ranges
from mmlab.show.canvas import Axes, Figure, finish
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.chips import Mark, chips, kind_of, label
from mmlab.show.patches import draw_patches
from mmlab.show.verdict import verdict_blocks

_MAX_ROWS = 12
_DIFFERS: Mark = ("fault", "≠ differs")


def _messages(messages: Sequence[Message]) -> list[b.Block]:
    rows: list[list[b.Cell]] = []
    for message in messages[:_MAX_ROWS]:
        parts = [
            b.Chip(f"{part.kind} {part.medium}", "embedding")
            if part.medium
            else b.Chip(label(part.text, 120))
            for part in message.parts[:_MAX_ROWS]
        ]
        if len(message.parts) > _MAX_ROWS:
            parts.append(b.Chip(f"… {len(message.parts) - _MAX_ROWS} more", "aside"))
        rows.append([message.role, b.Chips(parts)])
    return [b.Table((), rows), *b.more(len(messages) - _MAX_ROWS, "messages")]


def _named_clips(trace: Trace) -> list[tuple[str, Range]]:
    """Return each clip's range, with a name such as "video 2"."""
    kinds = [clip.modality for clip in trace.request.clips]
    names = (f"{kind} {kinds[: index + 1].count(kind)}" for index, kind in enumerate(kinds))
    return list(zip(names, trace.clip_ranges, strict=False))


def _expansion(trace: Trace) -> list[b.Block]:
    """Return the ids after expansion, with each placeholder range in brackets."""
    marks: dict[int, Mark] = {}
    for span in trace.ranges:
        for position in range(span.offset, min(span.offset + span.length, len(trace.ids))):
            if trace.ids[position] != trace.embedding_id:
                marks[position] = ("bookkeeping", "")
    marks |= dict.fromkeys(trace.merged, ("merged", "merged"))
    for difference in trace.differences:
        marks |= dict.fromkeys(range(difference.start, difference.end), _DIFFERS)
    if trace.miss:
        lost = trace.miss.position
        marks[lost] = ("fault", "merged" if lost in trace.merged else "")
    captions: dict[int, str] = {}
    spans = trusted_ranges(trace)
    for number, (span, following) in enumerate(zip_longest(spans, spans[1:]), 1):
        end = span.offset + span.length
        captions[span.offset] = f"{captions.get(span.offset, '')} ⟦ image {number}".strip()
        if following and following.offset < end:  # brackets that cross would seem to nest
            end = following.offset
            kind, note = _DIFFERS if marks.get(end) == _DIFFERS else ("merged", "")
            marks[end] = (kind, f"{note}, also ends image {number}".lstrip(", "))
        captions[end] = f"image {number} ⟧"
    for name, span in _named_clips(trace):
        end = span.offset + span.length
        captions[span.offset] = f"{captions.get(span.offset, '')} ⟦ {name}".strip()
        captions[end] = f"{name} ⟧ {captions.get(end, '')}".strip()
    legend = (
        "Solid blue: embeddings. Dashed: bookkeeping tokens. ⟦ ⟧: the placeholder range. "
        f"{'' if trace.tokenizer == 'model' else 'About '}{trace.total:,} tokens in all."
    )
    return [chips(trace.ids, trace, marks, captions), b.Small(legend)]


def _search(trace: Trace) -> list[b.Block]:
    """Return the ranges that vLLM's search finds, or the token at which it fails."""
    noun = "item" if trace.request.clips else "image"
    count = f"{len(trace.media_ranges)} of {counted(len(trace.request.media), noun)}"
    blocks: list[b.Block] = [b.Line("Found", count)]
    if trace.miss:
        position = trace.miss.search_position
        start = max(0, position - 300)
        marks: dict[int, Mark] = {position - start: ("fault", f"wanted {trace.miss.expected}")}
        blocks.append(chips(trace.search_ids[start : position + 4], trace, marks))
    elif trace.media_ranges:
        offsets, about = trace.token_offsets(), "" if trace.tokenizer == "model" else "≈"
        prefix = "image " if trace.request.clips else ""
        named = [(f"{prefix}{number}", span) for number, span in enumerate(trace.ranges, 1)]
        named = sorted(named + _named_clips(trace), key=lambda pair: pair[1].offset)
        rows = [[name, f"{about}{offsets[span.offset]}", str(span.length)] for name, span in named]
        blocks.append(b.Table((noun, "offset", "length"), rows[:_MAX_ROWS]))
    return blocks


def _differing_ids(ids: Sequence[int], start: int, end: int, trace: Trace) -> b.Chips:
    """Return chips for the ids that differ, with one more on each side."""
    first = max(0, start - 1)
    marks: dict[int, Mark] = dict.fromkeys(range(start - first, end - first), _DIFFERS)
    return chips(ids[first : end + 1], trace, marks)


def _comparison(trace: Trace) -> list[b.Block]:
    reference = trace.reference_ids
    if reference is None:
        return [b.Small("The processor rejects a prompt with more markers than images.")]
    if not trace.differences:
        remark = " The ids are correct, and only the search fails." if trace.miss else ""
        return [b.Line("Equal", f"every id.{remark}")]
    rows = [
        [
            _differing_ids(trace.ids, difference.start, difference.end, trace),
            _differing_ids(reference, difference.reference_start, difference.reference_end, trace),
        ]
        for difference in trace.differences[:_MAX_ROWS]
    ]
    table = b.Table(("vLLM", "Hugging Face processor"), rows)
    return [table, *b.more(len(trace.differences) - _MAX_ROWS, "places")]


def _stages(trace: Trace) -> dict[str, list[b.Block]]:
    stages: dict[str, list[b.Block]] = {}
    if trace.request.messages:
        stages["Messages"] = _messages(trace.request.messages)
    if trace.flattened:
        title = f"vLLM's flattening: the {trace.content_format} format"
        if trace.content_format == "string" or trace.flattened != trace.request.messages:
            stages[title] = _messages(trace.flattened)
        else:
            stages[title] = [b.Small("The parts reach the template as they were sent.")]
    if trace.prompt is not None:
        title = "The chat template" if trace.request.messages else "The prompt"
        stages[title] = [b.Code(b.shorten(trace.prompt, 1500).replace("\n", "↵\n"))]
    if trace.prompt_ids:
        stages["Token ids"] = [chips(trace.prompt_ids, trace)]
    if trace.search_ids:
        stages["Media expansion" if trace.request.clips else "Image expansion"] = _expansion(trace)
    if trace.search_ids and trace.checked:
        stages["vLLM's search for the placeholder"] = _search(trace)
        stages["Compared with the Hugging Face processor"] = _comparison(trace)
    return stages


@text_view(Trace)
def trace_blocks(trace: Trace) -> list[b.Block]:
    def workaround(finding: Finding) -> list[b.Block]:
        applies = finding.code == trace.cause
        return [b.Line("Workaround", trace.workaround)] if applies and trace.workaround else []

    blocks = verdict_blocks(trace, "Same", workaround)
    if trace.fix != "released":
        blocks.append(b.Line("Calculated", f"{FIXES[trace.fix]}."))
    for number, (title, stage) in enumerate(_stages(trace).items(), 1):
        blocks.append(b.Fold(f"{number}. {title}", stage, open=True))
    return blocks + b.footer(trace.basis)


@table_view(Trace)
def trace_table(trace: Trace) -> DataFrame:
    """Return a row for each token, with each embedding's box on its image."""
    count = len(trace.ids)
    images, boxes = np.full(count, np.nan), np.full((count, 4), np.nan)
    regions = np.full(count, None, object)
    for image, positions in enumerate(trace.embedding_positions()):
        images[positions] = image
        patches = trace.patches[image] if trace.patches else None  # an old report has none
        if patches and patches.regions and len(positions) == patches.embeddings:
            boxes[positions] = patches.stored_boxes()
            sizes = [region.embeddings for region in patches.regions]
            regions[positions] = np.repeat(patches.region_names(), sizes)
    kinds = {token: kind_of(token, trace) for token in set(trace.ids)}
    columns: dict[str, Any] = {
        "position": np.arange(count),
        "id": np.array(trace.ids, np.int64),
        "text": [trace.pieces[token] for token in trace.ids],
        "image": images,
        **dict(zip(("left", "top", "right", "bottom"), boxes.T, strict=True)),
        "region": regions,
        "kind": [kinds[token] for token in trace.ids],
        "offset": np.array(trace.token_offsets()[:-1], np.int64),
    }
    return data_frame(columns).astype({"image": "Int64"})


@plot_view(Trace, "boundary")
def plot_boundary(trace: Trace, ax: Axes | None) -> Figure:
    if not (trace.miss or trace.ranges):
        reason = trace.summary if trace.request.images else "The request has no image."
        raise MmlabError(f"There is no image boundary to draw. {reason}")
    return finish(draw_boundaries(trace, ax), trace.answer, trace)


@plot_view(Trace, "patches")
def plot_patches(trace: Trace, ax: Axes | None) -> Figure:
    if not trace.request.images:
        raise MmlabError("There are no patches to draw: the request has no image.")
    if not trace.search_ids:
        raise MmlabError(f"There are no patches to draw. {trace.summary}")
    if not trace.patches:
        raise MmlabError("This trace was stored without boxes. Run mmlab.tokens on its request.")
    return draw_patches(trace, ax)


@plot_view(Trace, "attention")
def plot_attention(trace: Trace, ax: Axes | None) -> Figure:
    if trace.attention is None:
        raise MmlabError("This trace was stored without masks. Run mmlab.tokens on its request.")
    if not trace.total or (trace.request.media and not trace.search_ids):
        raise MmlabError(f"There is no prompt to draw a mask for. {trace.summary}")
    return draw_attention(trace, trace.attention, ax)

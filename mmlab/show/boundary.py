"""Draws the tokens at the edges of images: as typed, from the processor and from vLLM."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from mmlab.core.messages import counted
from mmlab.core.trace import Range, Trace
from mmlab.show import canvas
from mmlab.show.canvas import Axes
from mmlab.show.chips import drawn_label, kind_of, runs
from mmlab.show.fonts import columns_of

_FILLS = {"embedding": "#BFE1F6", "bookkeeping": "#E4F2FB", "special": canvas.PALE, "text": "white"}
_MAX_EDGES = 4
_LEFT, _WIDTH, _ROW = 1.5, 7.35, 0.44  # inches
_LETTER = 0.076  # inches, in the monospaced font at 9 pt
_DIFFERS, _LOST = "≠", "✕"
_MARK_WIDTH = 0.16  # inches


class _Box(NamedTuple):
    """A token or a run of one token. It covers the expanded prompt's characters start to end."""

    start: int
    end: int
    token: int
    repeats: int
    position: int
    fault: str = ""  # its mark


class _Edge(NamedTuple):
    position: int  # in vLLM's ids
    name: str
    is_fault: bool = False


class _Row(NamedTuple):
    label: str
    boxes: list[_Box]
    span: range | None = None  # a placeholder range, which is drawn as a line under its tokens

    @property
    def height(self) -> float:
        return 0.4 if self.span else 1.0


def _boxes(ids: Sequence[int], trace: Trace) -> list[_Box]:
    offsets = list(accumulate((len(trace.pieces[token]) for token in ids), initial=0))
    return [
        _Box(offsets[position], offsets[position + count], ids[position], count, position)
        for position, count in runs(ids)
    ]


def _typed(trace: Trace, characters: int) -> list[_Box]:
    """Return the prompt before expansion, with each marker as wide as what replaces it."""
    lengths = [len(trace.pieces[token]) for token in trace.prompt_ids]
    for position, length in trace.expansions:
        lengths[position] = length
    offsets = list(accumulate(lengths, initial=0))
    if offsets[-1] != characters:  # this tokenizer's pieces do not add up to its text
        return []
    return [
        _Box(offsets[position], offsets[position + 1], token, 1, position)
        for position, token in enumerate(trace.prompt_ids)
    ]


def _wanted(trace: Trace, split: list[_Box]) -> list[_Box]:
    """Return the tokens that vLLM searches for, aligned with the ids that it has split."""
    assert trace.miss
    index = _index_of(trace.miss.search_position, split)
    actual, token = split[index], trace.miss.expected
    length, before = len(trace.pieces[token]), split[max(0, index - 2) : index]
    if before and before[0].token == trace.embedding_id:
        return [*before, _Box(actual.start, actual.start + length, token, 1, -1, _LOST)]
    after = split[index + 1 : index + 3]
    return [_Box(actual.end - length, actual.end, token, 1, -1, _LOST), *after]


def _index_of(position: int, boxes: Sequence[_Box]) -> int:
    return next(index for index, box in enumerate(boxes) if box.position + box.repeats > position)


def trusted_ranges(trace: Trace) -> tuple[Range, ...]:
    """Return the ranges before the first lost image, which can match a later image's place."""
    return trace.ranges[: trace.miss.image if trace.miss else None]


def _placed(trace: Trace) -> list[range]:
    return [
        range(span.offset, min(span.offset + span.length, len(trace.ids)))
        for span in trusted_ranges(trace)
    ]


def _lost_span(embeddings: list[int], trace: Trace) -> range:
    """Return the positions of a lost image: its embeddings and two tokens on each side."""
    return range(max(embeddings[0] - 2, 0), min(embeddings[-1] + 3, len(trace.ids)))


def _edges(trace: Trace) -> list[_Edge]:
    """Return each place where an image begins or ends or the ids are wrong, in order."""
    embeddings, placed = trace.embedding_positions(), _placed(trace)
    lost = [_lost_span(positions, trace) for positions in embeddings[len(placed) :] if positions]
    edges: list[_Edge] = []
    for number, span in enumerate(placed + lost, 1):
        if set(trace.ids[span.start : span.stop]) == {trace.embedding_id}:  # one box shows it all
            edges.append(_Edge(span[0], f"Around image {number}"))
            continue
        if number > 1 and span[0] - edges[-1].position <= 2:
            edges[-1] = _Edge(span[0], f"Between images {number - 1} and {number}")
        else:
            edges.append(_Edge(span[0], f"Before image {number}"))
        edges.append(_Edge(span[-1], f"After image {number}"))
    faults = [difference.start for difference in trace.differences]
    if trace.miss:
        faults.append(trace.miss.position)
    for position in faults:
        near = min(edges, key=lambda edge: abs(edge.position - position), default=None)
        if near and abs(near.position - position) <= 3:
            edges[edges.index(near)] = _Edge(position, near.name, True)
        else:
            edges.append(_Edge(position, f"At position {position}", True))
    return sorted(edges)


def _marked(boxes: list[_Box], spans: Iterable[tuple[int, int]]) -> list[_Box]:
    """Mark each box that has a position in one of the spans."""
    differing = {position for start, end in spans for position in range(start, end)}
    return [
        box
        if differing.isdisjoint(range(box.position, box.position + box.repeats))
        else box._replace(fault=_DIFFERS)
        for box in boxes
    ]


def _stages(trace: Trace) -> dict[str, list[_Box]]:
    """Return the whole prompt at each stage, on one scale of characters."""
    ours = _marked(_boxes(trace.ids, trace), ((span.start, span.end) for span in trace.differences))
    in_reference = ((span.reference_start, span.reference_end) for span in trace.differences)
    stages = {
        "typed": _typed(trace, ours[-1].end),
        "processor": _marked(_boxes(trace.reference_ids or (), trace), in_reference),
        "vllm": ours,
    }
    if miss := trace.miss:
        split = _boxes(trace.search_ids, trace)
        stages["split"] = [
            box._replace(fault=_LOST) if box.position == miss.search_position else box
            for box in split
        ]
        stages["wanted"] = _wanted(trace, split)
    return stages


def _are_equal(ours: list[_Box], theirs: list[_Box]) -> bool:
    """Return whether two rows have the same tokens over the same characters."""
    key = attrgetter("start", "end", "token", "repeats")
    return list(map(key, ours)) == list(map(key, theirs))


def _window(stages: dict[str, list[_Box]], edge: _Edge, trace: Trace) -> list[_Row]:
    """Return the rows of one panel: the part of each stage that is near the edge."""
    ours = stages["vllm"]
    centre = _index_of(edge.position, ours)
    low, high = ours[max(0, centre - 2)].start, ours[min(centre + 2, len(ours) - 1)].end

    def near(stage: str) -> list[_Box]:
        return [
            box._replace(start=max(box.start, low), end=min(box.end, high))
            for box in stages[stage]
            if box.end > low and box.start < high
        ]

    vllm, processor = near("vllm"), near("processor")
    rows = [_Row("the prompt, before\nimages expand", near("typed"))]
    if not trace.checked:
        rows.append(_Row("Hugging Face\nprocessor", vllm))
    elif _are_equal(vllm, processor):
        rows.append(_Row("vLLM's ids, and\nthe processor's", vllm))
    else:
        rows += [_Row("Hugging Face\nprocessor", processor), _Row("vLLM's ids", vllm)]
    if trace.miss and edge.position == trace.miss.position:
        rows.append(_Row("vLLM splits\nthem to search", near("split")))
        rows.append(_Row("and looks for", near("wanted")))
    if trace.checked:
        for number, span in enumerate(_placed(trace), 1):
            inside = [box for box in vllm if box.position in span]
            rows.append(_Row(f"range of image {number}", inside, span))
    return [row for row in rows if row.boxes]


def _caption(box: _Box, trace: Trace) -> str:
    text = drawn_label(trace.pieces[box.token], 20)
    caption = f"{text}\n{box.token if box.token >= 0 else '(unsplit)'}"
    return f"{caption} ×{box.repeats}" if box.repeats > 1 else caption


def _width(box: _Box, trace: Trace) -> float:
    letters = max(map(columns_of, _caption(box, trace).splitlines()))
    return 0.2 + _LETTER * letters + (_MARK_WIDTH if box.fault else 0)


def _columns(boxes: Sequence[_Box], trace: Trace) -> dict[int, float]:
    """Return the x in inches of each character offset, so that every caption has room."""
    x: dict[int, float] = {}
    for cut in sorted({edge for box in boxes for edge in (box.start, box.end)}):
        needs = [x[box.start] + _width(box, trace) for box in boxes if box.start < box.end == cut]
        x[cut] = max([*needs, *(earlier + 0.3 for earlier in x.values())], default=0.0)
    return x


def _draw_range(ax: Axes, boxes: list[_Box], span: range, x: dict[int, float], y: float) -> None:
    """Draw a line that ends in a bar where the range does, and in an arrow where it goes on."""
    first, last = boxes[0], boxes[-1]
    ends = x[first.start] + 0.05, x[last.end] - 0.05
    marks = (
        "|" if first.position == span[0] else "<",
        "|" if last.position + last.repeats > span[-1] else ">",
    )
    ax.plot(ends, (y, y), color=canvas.BLUE, lw=2)
    for end, mark in zip(ends, marks, strict=True):
        ax.plot(end, y, mark, color=canvas.BLUE, ms=9 if mark == "|" else 5, mew=2)


def _draw_panel(ax: Axes, rows: list[_Row], trace: Trace) -> None:
    x = _columns([box for row in rows for box in row.boxes], trace)
    across = max(x.values())
    size = 9 * min(1.0, canvas.size_of(ax)[0] / across)
    tops = list(accumulate((row.height for row in rows), initial=0.0))
    middles = [top + row.height / 2 for top, row in zip(tops, rows, strict=False)]
    for y, row in zip(middles, rows, strict=True):
        if row.span:
            _draw_range(ax, row.boxes, row.span, x, y)
            continue
        for box in row.boxes:
            fill = _FILLS[kind_of(box.token, trace)]
            look: dict[str, Any] = {"fc": fill, "ec": canvas.GREY, "lw": 0.8}
            if box.fault:
                look = {"fc": canvas.FILLS["bad"], "ec": canvas.RED, "lw": 2.5}
            left, width = x[box.start] + 0.03, x[box.end] - x[box.start] - 0.06
            canvas.rectangle(ax, left, y - 0.44, width, 0.88, **look)
            if box.fault:
                canvas.write(ax, left + 0.11, y, box.fault, fontsize=size * 1.3, weight="bold")
                left, width = left + _MARK_WIDTH, width - _MARK_WIDTH
            font = {"family": "monospace", "weight": "bold" if box.fault else "normal"}
            canvas.write(
                ax,
                left + width / 2,
                y,
                _caption(box, trace),
                fontsize=size,
                in_layout=False,
                **font,
            )
    ax.set(xlim=(0, across), ylim=(tops[-1], 0), xticks=[])
    ax.set_yticks(middles, [row.label for row in rows], fontsize=8.5)
    canvas.bare(ax)


def draw_boundaries(trace: Trace, ax: Axes | None) -> Axes:
    """Draw a panel for each of the first edges, faults first, and return the axes to title."""
    edges, stages = _edges(trace), _stages(trace)
    lost = trace.miss.position if trace.miss else None
    ranked = sorted(edges, key=lambda edge: (edge.position != lost, not edge.is_fault))
    if trace.miss:  # its rows take the room of two other edges
        ranked = [edge for edge in ranked if edge.is_fault]
    shown = sorted(ranked[:_MAX_EDGES])
    windows = [_window(stages, edge, trace) for edge in shown]
    places, top = [], 0.0
    for window in windows:
        down = _ROW * sum(row.height for row in window)
        places.append((_LEFT, top, _WIDTH, down))
        top += down + 0.32
    panels = canvas.panels(ax, places)
    for panel, edge, window in zip(panels, shown, windows, strict=True):
        _draw_panel(panel, window, trace)
        name = f"✕ {edge.name}" if edge.is_fault else edge.name
        panel.set_title(name, loc="left", fontsize=9.5, weight="bold", pad=3)
    key = "Each token's text and id; \\n is a newline and · a space."
    if trace.differences:
        key += f" {_DIFFERS} marks ids that differ."
    if hidden := len(edges) - len(shown):
        key += f" Not drawn: {counted(hidden, 'other edge')}."
    panels[-1].set_xlabel(key, fontsize=9)
    return ax or panels[0]

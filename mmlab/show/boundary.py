"""Draws the tokens at the edges of images: as typed, from the processor and from vLLM."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from mmlab.core.trace import Range, Trace
from mmlab.show import canvas
from mmlab.show.canvas import Axes
from mmlab.show.chips import kind_of, label, runs

_FILLS = {"embedding": "#BFE1F6", "bookkeeping": "#E4F2FB", "special": canvas.PALE, "text": "white"}
_MAX_EDGES = 4
_LEFT, _WIDTH, _ROW = 1.5, 7.35, 0.5  # inches
_LETTER = 0.076  # inches, in the monospaced font at 9 pt


class _Box(NamedTuple):
    """A token or a run of one token. It covers the expanded prompt's characters start to end."""

    start: int
    end: int
    token: int
    repeats: int
    position: int
    is_fault: bool = False


class _Edge(NamedTuple):
    position: int  # in vLLM's ids
    name: str
    is_fault: bool = False


Rows = dict[str, list[_Box]]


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
        return [*before, _Box(actual.start, actual.start + length, token, 1, -1, True)]
    after = split[index + 1 : index + 3]
    return [_Box(actual.end - length, actual.end, token, 1, -1, True), *after]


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
    for position in [*faults, trace.miss.position] if trace.miss else faults:
        near = min(edges, key=lambda edge: abs(edge.position - position), default=None)
        if near and abs(near.position - position) <= 3:
            edges[edges.index(near)] = _Edge(position, near.name, True)
        else:
            edges.append(_Edge(position, f"At position {position}", True))
    return sorted(edges)


def _rows(trace: Trace) -> Rows:
    differing = {position for span in trace.differences for position in range(span.start, span.end)}
    ours = [box._replace(is_fault=box.position in differing) for box in _boxes(trace.ids, trace)]
    rows = {
        "typed": _typed(trace, ours[-1].end),
        "processor": _boxes(trace.reference_ids or (), trace),
        "vllm": ours,
    }
    if miss := trace.miss:
        split = _boxes(trace.search_ids, trace)
        rows["split"] = [
            box._replace(is_fault=box.position == miss.search_position) for box in split
        ]
        rows["wanted"] = _wanted(trace, split)
    return rows


def _window(rows: Rows, edge: _Edge, trace: Trace) -> Rows:
    """Return the part of each row that is near one edge, under its label in the figure."""
    ours = rows["vllm"]
    centre = _index_of(edge.position, ours)
    low, high = ours[max(0, centre - 2)].start, ours[min(centre + 2, len(ours) - 1)].end
    near = {
        name: [
            box._replace(start=max(box.start, low), end=min(box.end, high))
            for box in row
            if box.end > low and box.start < high
        ]
        for name, row in rows.items()
    }
    named = {"the prompt, before\nimages expand": near["typed"]}
    if not trace.checked:
        named["Hugging Face\nprocessor"] = near["vllm"]
    elif [box[:4] for box in near["processor"]] == [box[:4] for box in near["vllm"]]:
        named["vLLM's ids, and\nthe processor's"] = near["vllm"]
    else:
        named |= {"Hugging Face\nprocessor": near["processor"], "vLLM's ids": near["vllm"]}
    if trace.miss and edge.position == trace.miss.position:
        named |= {"vLLM splits\nthem to search": near["split"], "and looks for": near["wanted"]}
    for number, span in enumerate(_placed(trace) if trace.checked else (), 1):
        if inside := [box for box in near["vllm"] if box.position in span]:
            named[f"range of image {number}"] = inside
    return {name: row for name, row in named.items() if row}


def _caption(box: _Box, trace: Trace) -> str:
    piece = trace.pieces[box.token]
    text = canvas.legible(label(piece, 20 if piece.isascii() else 6), "monospace")
    caption = f"{text}\n{box.token if box.token >= 0 else '(unsplit)'}"
    return f"{caption} ×{box.repeats}" if box.repeats > 1 else caption


def _columns(boxes: Sequence[_Box], trace: Trace) -> dict[int, float]:
    """Return the x in inches of each character offset, so that every caption has room."""
    x: dict[int, float] = {}
    for cut in sorted({edge for box in boxes for edge in box[:2]}):
        needs = [
            x[box.start] + 0.2 + _LETTER * max(map(len, _caption(box, trace).splitlines()))
            for box in boxes
            if box.start < box.end == cut
        ]
        x[cut] = max([*needs, *(earlier + 0.3 for earlier in x.values())], default=0.0)
    return x


def _height(name: str) -> float:
    return 0.4 if name.startswith("range") else 1.0


def _draw(ax: Axes, rows: Rows, trace: Trace) -> None:
    x = _columns([box for row in rows.values() for box in row], trace)
    across = max(x.values())
    size = 9 * min(1.0, canvas.size_of(ax)[0] / across)
    tops = list(accumulate(map(_height, rows), initial=0.0))
    middles = [top + _height(name) / 2 for top, name in zip(tops, rows, strict=False)]
    for y, (name, row) in zip(middles, rows.items(), strict=True):
        if name.startswith("range"):
            span = _placed(trace)[int(name.split()[-1]) - 1]
            ends = x[row[0].start] + 0.05, x[row[-1].end] - 0.05
            marks = (
                "|" if row[0].position == span[0] else "<",
                "|" if row[-1].position + row[-1].repeats > span[-1] else ">",
            )
            ax.plot(ends, (y, y), color=canvas.BLUE, lw=2)
            for end, mark in zip(ends, marks, strict=True):
                ax.plot(end, y, mark, color=canvas.BLUE, ms=9 if mark == "|" else 5, mew=2)
            continue
        for box in row:
            fill = _FILLS[kind_of(box.token, trace)]
            look: dict[str, Any] = {"fc": fill, "ec": canvas.GREY, "lw": 0.8}
            if box.is_fault:
                look = {"fc": canvas.FILLS["bad"], "ec": canvas.RED, "lw": 2.5}
            left, width = x[box.start] + 0.03, x[box.end] - x[box.start] - 0.06
            canvas.rectangle(ax, left, y - 0.42, width, 0.84, **look)
            font = {"family": "monospace", "weight": "bold" if box.is_fault else "normal"}
            canvas.write(ax, left + width / 2, y, _caption(box, trace), fontsize=size, **font)
    ax.set(xlim=(0, across), ylim=(tops[-1], 0), xticks=[])
    ax.set_yticks(middles, list(rows), fontsize=8.5)
    canvas.bare(ax)


def draw_boundaries(trace: Trace, ax: Axes | None) -> Axes:
    """Draw a panel for each of the first edges, faults first, and return the axes to title."""
    edges, rows = _edges(trace), _rows(trace)
    lost = trace.miss.position if trace.miss else None
    ranked = sorted(edges, key=lambda edge: (edge.position != lost, not edge.is_fault))
    shown = sorted(ranked[:_MAX_EDGES])
    windows = [_window(rows, edge, trace) for edge in shown]
    places, top = [], 0.0
    for window in windows:
        down = _ROW * sum(map(_height, window))
        places.append((_LEFT, top, _WIDTH, down))
        top += down + 0.42
    panels = canvas.panels(ax, places)
    for panel, edge, window in zip(panels, shown, windows, strict=True):
        _draw(panel, window, trace)
        name = f"✕ {edge.name}" if edge.is_fault else edge.name
        panel.set_title(name, loc="left", fontsize=9.5, weight="bold", pad=3)
    key = "Each token's text and id; \\n is a newline and · a space."
    if len(edges) > len(shown):
        key += f" {len(edges) - len(shown)} more edges are not drawn."
    panels[-1].set_xlabel(key, fontsize=9)
    return ax or panels[0]

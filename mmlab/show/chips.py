"""Token ids as chips, with white space made visible, runs folded and long text left out."""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from mmlab.core.trace import Trace
from mmlab.show.blocks import Chip, ChipKind, Chips
from mmlab.show.fonts import columns_of, legible

Mark = tuple[ChipKind, str]  # another style for a chip, and a note
_VISIBLE = str.maketrans({"\n": "\\n", " ": "·", "\t": "\\t", "\r": "\\r"})
_CONTEXT = 10  # chips kept on each side of anything marked
_MAX_CHIPS = 120
_SHORTEST_RUN = 4


def label(piece: str, max_length: int = 44) -> str:
    """Return a token's text as a short label with visible white space."""
    if len(piece) > 4 and not piece.strip("\n"):
        return f"\\n ×{len(piece)}"
    if len(piece) > max_length:
        piece = f"{piece[: max_length // 2]}…{piece[-max_length // 2 :]}"
    return piece.translate(_VISIBLE)


def drawn_label(piece: str, columns: int) -> str:
    """Return the label for a figure, about this many monospaced letters wide at most."""
    for length in range(columns, 1, -2):
        text = legible(label(piece, length), "monospace")
        if columns_of(text) <= columns + 6:
            break
    return text


def kind_of(token: int, trace: Trace) -> ChipKind:
    piece = trace.pieces[token]
    if token == trace.embedding_id or token in trace.clip_embedding_ids:
        return "embedding"
    if token >= 0 and len(piece) > 2 and piece[0] + piece[-1] in ("<>", "[]"):
        return "bookkeeping" if token in trace.bookkeeping_ids else "special"
    return "text"


def runs(ids: Sequence[int], unfolded: Collection[int] = ()) -> list[tuple[int, int]]:
    """Return (position, count) for each run of one id.

    A short run, or one with an `unfolded` position inside it, is returned as single tokens.
    """
    spans, start = [], 0
    for _, group in groupby(ids):
        end = start + len(list(group))
        if end - start < _SHORTEST_RUN or any(start < position < end - 1 for position in unfolded):
            spans += [(position, 1) for position in range(start, end)]
        else:
            spans.append((start, end - start))
        start = end
    return spans


def _chip(token: int, count: int, trace: Trace, mark: Mark | None) -> Chip:
    kind, note = mark or (kind_of(token, trace), "")
    if token < 0:
        note = note or f"≈{trace.weights[token]:,} tok"
    text = label(trace.pieces[token])
    if count > 1:
        text += f" ×{count}"
    return Chip(text, kind, token if token >= 0 else None, note)


def _runs_to_show(spans: list[tuple[int, int]], marked: set[int], faults: set[int]) -> set[int]:
    """Return the indices of all runs of a short list, or else of those near a mark or a fault."""
    if len(spans) <= _MAX_CHIPS:
        return set(range(len(spans)))
    shown = {*range(_CONTEXT), *range(len(spans) - _CONTEXT, len(spans))}
    notable = [index for index, (start, count) in enumerate(spans) if count > 1 or start in marked]
    for index in sorted(notable, key=lambda index: spans[index][0] not in faults):
        if len(shown) >= _MAX_CHIPS:
            break
        shown.update(range(index - _CONTEXT, index + _CONTEXT + 1))
    return shown


def chips(
    ids: Sequence[int],
    trace: Trace,
    marks: Mapping[int, Mark] | None = None,
    captions: Mapping[int, str] | None = None,
) -> Chips:
    """Return the ids as chips. `marks` restyle a position, and `captions` go before one."""
    marks, captions = marks or {}, captions or {}
    faults = {position for position, (kind, _) in marks.items() if kind == "fault"}
    spans = runs(ids, sorted(faults)[:20])
    shown = _runs_to_show(spans, {*marks, *captions}, faults)
    row: list[Chip] = []
    for is_shown, indices in groupby(range(len(spans)), key=shown.__contains__):
        group = [spans[index] for index in indices]
        if not is_shown:
            row.append(Chip(f"… {sum(count for _, count in group):,} more …", "aside"))
            continue
        for start, count in group:
            if start in captions:
                row.append(Chip(captions[start], "aside"))
            ends = faults & {start, start + count - 1}  # a run with a fault inside is not folded
            mark = marks[min(ends)] if ends else marks.get(start) if count == 1 else None
            row.append(_chip(ids[start], count, trace, mark))
    if len(ids) in captions:
        row.append(Chip(captions[len(ids)], "aside"))
    return Chips(row)

"""The views of a trace: its stages as text, a row a token, and three plots."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmlab.core.case import FIXES
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.request import Message
from mmlab.core.trace import Attention, LayerKind, Range, Trace
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.boundary import draw_boundaries, trusted_ranges
from mmlab.show.canvas import Axes, Figure, finish
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.chips import Mark, chips, kind_of, label
from mmlab.show.patches import draw_patches
from mmlab.show.verdict import verdict_blocks

_MAX_POINTS = 720  # on each side; more would be finer than the figure's pixels
_HIDDEN, _EARLIER, _LATER, _TOO_FAR = range(4)
_COLOURS = ["white", canvas.BLUE, canvas.ORANGE, "#DDDDDD"]


def embedding_blocks(trace: Trace) -> NDArray[Any]:
    """Return for each token of the prompt the number of its run of embeddings, or -1 for text."""
    weights = np.diff(trace.token_offsets())
    has_audio = any(medium.modality == "audio" for medium in trace.request.media)
    visual = (trace.embedding_id, *(() if has_audio else trace.clip_embedding_ids))
    is_embedding = np.repeat(np.isin(trace.ids, visual), weights)
    starts = is_embedding & ~np.concatenate(([False], is_embedding[:-1]))
    return np.where(is_embedding, np.cumsum(starts) - 1, -1)


def _heading(layer: LayerKind, attention: Attention) -> str:
    if layer.window:
        name = "Local layers" if len(attention.layers) > 1 else "Every layer"
        return f"{name}: a sliding window of {layer.window:,}"
    if layer.chunk:
        return f"Local layers: chunks of {layer.chunk:,}"
    if attention.has_linear_layers:
        return "Layers with full attention (the linear ones have no mask)"
    return "Global layers: the whole prompt" if len(attention.layers) > 1 else "Every layer"


def _title(trace: Trace, attention: Attention, looks_ahead: bool) -> str:
    sentences = ["Attention is causal: each token sees only itself and earlier tokens."]
    if not attention.known:
        sentences = [
            "Assumed causal: mmlab does not know whether this model's images attend both ways."
        ]
    elif looks_ahead and attention.vllm_both_ways:
        sentences = [
            "An image's embeddings see each other both ways; text sees only what came before."
        ]
    elif looks_ahead:
        sentences = [
            "In transformers an image's embeddings see each other both ways. This vLLM release "
            "ignores that and uses causal attention."
        ]
    local_layers = [layer for layer in attention.layers if layer.is_local]
    if local_layers:
        span = local_layers[0].window or local_layers[0].chunk or 0
        if trace.total <= span:
            sentences.append(f"The prompt is within the local layers' reach of {span:,} tokens.")
        else:
            sentences.append(f"Local layers reach back {span:,} tokens at most.")
    if attention.vllm_window_everywhere:
        sentences.append("With these versions, vLLM applies the window to the global layers too.")
    return " ".join(sentences)


def _mark_images(ax: Axes, trace: Trace) -> None:
    """Draw a bar over the columns of each image's embeddings."""
    offsets, inches = trace.token_offsets(), canvas.size_of(ax)[0]
    above: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    for number, positions in enumerate(trace.embedding_positions(), 1):
        if not positions:
            continue
        start, end = offsets[positions[0]], offsets[positions[-1]] + 1
        ax.broken_barh([(start, end - start)], (1.008, 0.05), fc="#BFE1F6", **above)
        room = (end - start) / trace.total * inches
        if room > 0.16:
            words = f"image {number}" if room > 0.55 else str(number)
            canvas.write(ax, (start + end) / 2, 1.031, words, fontsize=7.5, **above)


def _legend(states: set[int], attention: Attention) -> list[Any]:
    later = "sees a later embedding of its image"
    if not attention.vllm_both_ways:
        later = "sees it in transformers, not in this vLLM"
    swatches = {
        _EARLIER: canvas.swatch("sees it", fc=_COLOURS[_EARLIER]),
        _LATER: canvas.swatch(later, fc=_COLOURS[_LATER], ec="white", hatch="///"),
        _TOO_FAR: canvas.swatch("too far back", fc=_COLOURS[_TOO_FAR]),
        _HIDDEN: canvas.swatch("later, so masked", fc=_COLOURS[_HIDDEN], ec=canvas.GREY),
    }
    return [swatch for state, swatch in swatches.items() if state in states]


def draw_attention(trace: Trace, attention: Attention, ax: Axes | None) -> Figure:
    from matplotlib.colors import ListedColormap

    total = trace.total
    positions = np.linspace(0, total - 1, min(total, _MAX_POINTS)).round().astype(np.int64)
    blocks = embedding_blocks(trace)[positions]
    is_earlier = positions[None, :] <= positions[:, None]
    side = 3.55 if len(attention.layers) > 1 else 4.6
    places = [(0.85 + 4.35 * index, 0, side, side) for index in range(len(attention.layers))]
    panels, states = canvas.panels(ax, places), set()
    for layer, panel in zip(attention.layers, panels, strict=True):
        mask = layer.mask(positions, blocks)
        state = np.select(
            [mask & is_earlier, mask, is_earlier], [_EARLIER, _LATER, _TOO_FAR], _HIDDEN
        )
        states |= set(np.unique(state).tolist())
        style: dict[str, Any] = {"vmin": 0, "vmax": 3, "interpolation": "nearest", "aspect": "auto"}
        panel.imshow(state, ListedColormap(_COLOURS), extent=(0, total, total, 0), **style)
        if (state == _LATER).any():
            centres, later = positions + 0.5, (state == _LATER).astype(np.int8)
            hatch = panel.contourf(
                centres, centres, later, [0.5, 2], colors="none", hatches=["///"]
            )
            hatch.set(edgecolor="white", linewidth=0)
        _mark_images(panel, trace)
        panel.set(xlim=(0, total), ylim=(total, 0))
        panel.locator_params(nbins=5, integer=True)
        panel.set_title(_heading(layer, attention), loc="left", fontsize=10, y=1.06)
        panel.set_xlabel("key position (attended to)", fontsize=9)
        panel.set_ylabel("query position (attending)", fontsize=9)
    keys = _legend(states, attention)
    style = {"fontsize": 9, "frameon": False, "loc": "upper left", "borderaxespad": 0}
    if len(panels) > 1:
        panels[0].legend(handles=keys, bbox_to_anchor=(0, -0.15), ncols=len(keys), **style)
    else:
        panels[0].legend(handles=keys, bbox_to_anchor=(1.04, 1), **style)
    return canvas.finish(ax or panels[0], _title(trace, attention, _LATER in states), trace)


_MAX_ROWS = 12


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
    kinds = [clip.modality for clip in trace.request.clips]
    names = (f"{kind} {kinds[: index + 1].count(kind)}" for index, kind in enumerate(kinds))
    return list(zip(names, trace.clip_ranges, strict=False))


def _expansion(trace: Trace) -> list[b.Block]:
    marks: dict[int, Mark] = {}
    for span in trace.ranges:
        for position in range(span.offset, min(span.offset + span.length, len(trace.ids))):
            if trace.ids[position] != trace.embedding_id:
                marks[position] = ("bookkeeping", "")
    marks |= dict.fromkeys(trace.merged, ("merged", "merged"))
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
            marks[end] = ("merged", f"also ends image {number}")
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
    noun = "item" if trace.request.clips else "image"
    count = f"{len(trace.media_ranges)} of {len(trace.request.media)} {noun}(s)"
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
    marks: dict[int, Mark] = dict.fromkeys(range(start - first, end - first), ("fault", "differs"))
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

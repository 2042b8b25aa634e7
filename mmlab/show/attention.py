"""Draws which positions of a prompt may attend to which, for each kind of layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmlab.core.trace import Attention, LayerKind, Trace
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure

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


def _direction(attention: Attention, looks_ahead: bool) -> str:
    if not attention.known:
        return "Assumed causal: mmlab does not know whether this model's images attend both ways."
    if not looks_ahead:
        return "Attention is causal: each token sees only itself and earlier tokens."
    if attention.vllm_both_ways:
        return "An image's embeddings see each other both ways; text sees only what came before."
    return (
        "In transformers an image's embeddings see each other both ways. This vLLM release "
        "ignores that and uses causal attention."
    )


def _title(trace: Trace, attention: Attention, looks_ahead: bool) -> str:
    sentences = [_direction(attention, looks_ahead)]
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
    side = 2.7 if len(attention.layers) > 1 else 3.0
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
        panels[0].legend(handles=keys, bbox_to_anchor=(0, -0.18), ncols=len(keys), **style)
    else:
        panels[0].legend(handles=keys, bbox_to_anchor=(1.04, 1), **style)
    return canvas.finish(ax or panels[0], _title(trace, attention, _LATER in states), trace)

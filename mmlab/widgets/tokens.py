"""The explorer of a trace, with tokens beside pixels: pointing at one highlights the other."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from mmlab.core.case import FIXES, Case
from mmlab.core.trace import Trace
from mmlab.generate.engines.base import Engine
from mmlab.show.chips import kind_of, label
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import choice, remark, row
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import findings_of
from mmlab.widgets.page import SCRIPTS
from mmlab.widgets.panel import Sheet
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.server_controls import ServerControls
from mmlab.widgets.spelling import literal, to_jpeg
from mmlab.widgets.view import Live, Tab

_CONTEXT = 14  # tokens shown before an image and after it
_PHOTO_SIDE = 900
_HELP = "Point at a token to highlight its pixels, or at the photo to highlight its tokens."


def _surroundings(trace: Trace, positions: list[int]) -> range:
    """Return an image's positions with a few on each side, up to another image's embeddings."""
    start, end = positions[0], positions[-1] + 1
    while start > max(0, positions[0] - _CONTEXT) and trace.ids[start - 1] != trace.embedding_id:
        start -= 1
    last = min(len(trace.ids), positions[-1] + 1 + _CONTEXT)
    while end < last and trace.ids[end] != trace.embedding_id:
        end += 1
    return range(start, end)


def _kind_at(position: int, trace: Trace) -> str:
    if trace.miss and trace.miss.position == position:
        return "fault"
    if any(span.start <= position < max(span.end, span.start + 1) for span in trace.differences):
        return "differs"
    return kind_of(trace.ids[position], trace)


def _pieces(trace: Trace, image: int) -> Iterator[dict[str, Any]]:
    """Yield the single tokens and the runs of one region's embeddings, in the prompt's order."""
    positions, offsets = trace.embedding_positions()[image], trace.token_offsets()
    regions = trace.patches[image].regions
    numbers = [number for number, region in enumerate(regions) for _ in range(region.embeddings)]
    region_at = dict(zip(positions, numbers, strict=True))
    box_at = {position: box for box, position in enumerate(positions)}
    shown = _surroundings(trace, positions)
    if shown.start:
        yield {"kind": "aside", "text": f"… {offsets[shown.start]:,} tokens"}
    for region, group in groupby(shown, region_at.get):
        run = list(group)
        for position in run if region is None else run[:1]:
            token = trace.ids[position]
            text = label(trace.pieces[token], 30)
            piece = {"text": text, "id": token, "position": offsets[position]}
            if region is not None:
                yield piece | {"region": region, "first": box_at[position], "count": len(run)}
            else:
                yield piece | {"kind": _kind_at(position, trace)}
    if rest := offsets[-1] - offsets[shown.stop]:
        yield {"kind": "aside", "text": f"{rest:,} tokens …"}


def _scene(trace: Trace, image: int) -> dict[str, Any] | None:
    """Return what the script draws, or None if the image has no tokens with known boxes."""
    positions = trace.embedding_positions()
    if image >= min(len(trace.patches), len(positions)):
        return None
    patches = trace.patches[image]
    boxes = patches.boxes()
    if not len(boxes) or len(positions[image]) != len(boxes):
        return None
    firsts = accumulate((region.embeddings for region in patches.regions), initial=0)
    names = patches.region_names()
    return {
        "width": patches.width,
        "height": patches.height,
        "boxes": boxes.astype("<f4").tobytes(),
        "regions": [
            vars(region) | {"name": name, "first": first}
            for region, name, first in zip(patches.regions, names, firsts, strict=False)
        ],
        "pieces": list(_pieces(trace, image)),
        "about": "≈" if trace.weights else "",
    }


class Pointing(anywidget.AnyWidget):  # type: ignore[misc]
    """Shows one image at a time, so that a prompt with fifty stays quick."""

    _esm = SCRIPTS / "pointing.js"
    scene = traitlets.Dict().tag(sync=True)
    photo = traitlets.Bytes().tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self._pictured: object = None

    def show(self, trace: Trace, index: int, version: object = None) -> bool:
        """Show an image's tokens, if it has any. `version` changes when its file does."""
        scene = _scene(trace, index)
        if scene is None:
            return False
        image, patches = trace.request.images[index], trace.patches[index]
        pictured = image, patches.width, patches.height, patches.orientation, version
        with self.hold_sync():
            if pictured != self._pictured:  # decoding a phone's photo takes longer than the rest
                self.photo, self._pictured = to_jpeg(patches.picture(image, _PHOTO_SIDE)), pictured
            self.scene = scene
        return True


class TokensExplorer(Explorer):
    def __init__(
        self, trace: Trace, plot: str | None = "auto", engine: Engine | None = None
    ) -> None:
        if plot == "auto":
            plot = "patches" if _scene(trace, 0) else "boundary"
        super().__init__(trace, plot)
        self.editor = RequestEditor(self, trace.request, self._adopt, can_choose=True)
        self._server = ServerControls(self, trace.deployment, "content_format")
        fixes = {title: name for name, title in FIXES.items()}
        self._fix = self.add("fix", choice("newline patch", fixes, trace.fix, 270))
        self.pointing: Pointing | None = None
        self.view.live["patches"] = Live(_HELP, self._draw_pointing)
        if engine:
            self._add_comparison(engine)
        self.quick(self._call)
        self.keep_findings(trace.findings)
        patch = ([], [self._fix]) if trace.fix == "released" else ([self._fix], [])
        self.lay_out(self.editor.widget, self._server.row(*patch))

    def _add_comparison(self, engine: Engine) -> None:
        answers, named = Sheet(self.page), Named("engine", engine)
        purpose = "Run the model on vLLM's token ids and on the processor's."
        compare = self.slow(
            "Compare", purpose, lambda: api("compare_ids", named, self._call()), answers
        )
        tab = answers.under(row(compare, w.HTML(remark(purpose))))
        self.view.extra_tabs["compare"] = Tab("Effect on the answer", lambda: tab)

    def _draw_pointing(self) -> Pointing | None:
        self.pointing = self.pointing or Pointing()
        photos = [card for card in self.editor.cards if card.medium.modality == "image"]
        if not photos:
            return None
        card = self.editor.chosen if self.editor.chosen in photos else photos[0]
        has_tokens = self.pointing.show(self.result, photos.index(card), card.version)
        return self.pointing if has_tokens else None

    def _refreshed(self) -> None:
        trace = None if self.is_stale else self.result
        self.editor.judge(trace and trace.deployment, trace)

    def _adopt(self, case: Case) -> str:
        deployment = self._server.complete(case.deployment)
        request = case.request or replace(self.editor.request(), model=None)
        self.keep_findings(findings_of(replace(case, deployment=deployment, request=request)))
        self._server.load(deployment)
        self._fix.value = "released"
        return self._server.describe()

    def _call(self) -> Call:
        model, fix = self._server.model.value, self._fix.value
        keeps_outline = model == self._start.deployment.model and self._start.tokenizer == "outline"
        return api(
            "tokens",
            literal(self.editor.request()),
            model,
            **self._server.arguments(),
            tokenizer="outline" if keeps_outline else None,
            fix=None if fix == "released" else fix,
        )

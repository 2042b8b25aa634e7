"""The explorer of a trace, with tokens beside pixels: pointing at one highlights the other."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from mmlab.core.case import FIXES, Case
from mmlab.core.errors import MmlabError
from mmlab.core.trace import Trace
from mmlab.generate.engines.base import Engine
from mmlab.show.chips import kind_of, label
from mmlab.show.verdict import caveat
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import choice, remark, reveal, row, styled
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import findings_of, to_jpeg
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.server_controls import ServerControls
from mmlab.widgets.spelling import literal
from mmlab.widgets.view import SCRIPTS

_CONTEXT = 14  # tokens shown before an image and after it
_PHOTO_SIDE = 900


def _surroundings(trace: Trace, positions: list[int]) -> range:
    """Return an image's positions with a few on each side, up to another image's embeddings."""
    start, end = positions[0], positions[-1] + 1
    while start > max(0, positions[0] - _CONTEXT) and trace.ids[start - 1] != trace.embedding_id:
        start -= 1
    last = min(len(trace.ids), positions[-1] + 1 + _CONTEXT)
    while end < last and trace.ids[end] != trace.embedding_id:
        end += 1
    return range(start, end)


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
                is_lost = trace.miss and trace.miss.position == position
                yield piece | {"kind": "fault" if is_lost else kind_of(token, trace)}
    if rest := offsets[-1] - offsets[shown.stop]:
        yield {"kind": "aside", "text": f"{rest:,} tokens …"}


def _scene(trace: Trace, image: int) -> dict[str, Any]:
    patches, positions = trace.patches[image], trace.embedding_positions()
    boxes = patches.boxes()
    if not len(boxes):
        raise MmlabError("mmlab does not know which pixels this model's image tokens cover.")
    if image >= len(positions) or len(positions[image]) != len(boxes):
        raise MmlabError("This image did not reach the prompt, so it has no tokens to point at.")
    firsts = accumulate((region.embeddings for region in patches.regions), initial=0)
    names = patches.region_names()
    return {
        "width": patches.width,
        "height": patches.height,
        "photo": to_jpeg(patches.picture(trace.request.images[image], _PHOTO_SIDE)),
        "boxes": boxes.astype("<f4").tobytes(),
        "regions": [
            vars(region) | {"name": name, "first": first}
            for region, name, first in zip(patches.regions, names, firsts, strict=False)
        ],
        "pieces": list(_pieces(trace, image)),
        "about": "≈" if trace.weights else "",
        "caveat": str(caveat(trace) or ""),
    }


class _PointingScript(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "pointing.js"
    scene = traitlets.Dict().tag(sync=True)


class Pointing:
    """Shows one image at a time, so that a prompt with fifty stays quick."""

    def __init__(self) -> None:
        self.script, self._why_not = _PointingScript(), w.HTML()
        self.image = w.Dropdown(**styled("image to show", 330))
        self.image.observe(self._draw, "index")
        self._trace: Trace | None = None
        self.widget = w.VBox([self.image, self._why_not, self.script])

    def show(self, trace: Trace | None) -> None:
        if trace is self._trace:
            return
        self._trace = None  # nothing is drawn while the choice is rebuilt
        images = trace.request.images[: len(trace.patches)] if trace else ()
        chosen = self.image.index or 0
        self.image.options = [
            f"{number}. {image.name or 'image'}, {image}" for number, image in enumerate(images, 1)
        ]
        if images:
            self.image.index = min(chosen, len(images) - 1)
        reveal(self.widget, images)
        reveal(self.image, len(images) > 1)
        self._trace = trace
        self._draw()

    def _draw(self, _change: object = None) -> None:
        if self._trace is None or self.image.index is None:
            return
        try:
            self.script.scene, self._why_not.value = _scene(self._trace, self.image.index), ""
        except MmlabError as error:
            self.script.scene, self._why_not.value = {}, remark(str(error))


class TokensExplorer(Explorer):
    def __init__(
        self, trace: Trace, plot: str | None = "boundary", engine: Engine | None = None
    ) -> None:
        super().__init__(trace)
        self.editor = RequestEditor(self, trace.request, self._adopt)
        shown = ("content_format", "interleave_mm_strings")
        self._server = ServerControls(self, trace.deployment, *shown)
        fixes = {title: name for name, title in FIXES.items()}
        self._fix = self.add("fix", choice("patch", fixes, trace.fix, 250))
        self._pointing: Pointing | None = None
        self._live = w.VBox()
        self.page.when_loaded(self._go_live)
        view = self.view(plot, lead=1)
        self.quick(self._call, view)
        self.keep_findings(trace.findings)
        self.lay_out(
            self.editor.widget,
            self._server.model_row,
            row(*self._server.settings, self._fix),
            self.note,
            self._live,
            *(self._comparison(engine) if engine else ()),
            view.widget,
        )

    def _comparison(self, engine: Engine) -> list[Any]:
        answers, named = self.view("chances"), Named("engine", engine)
        compare = self.slow("Compare", lambda: api("compare_ids", named, self._call()), answers)
        question = w.Label("Run vLLM's ids and the processor's ids on the model:")
        return [row(question, compare), self.progress, answers.widget]

    def _go_live(self) -> None:
        self._pointing = Pointing()
        self.controls["image"] = self._pointing.image
        self._live.children = [self._pointing.widget]
        self.refresh()

    def _refreshed(self) -> None:
        if self._pointing:
            self._pointing.show(None if self.is_stale else self.result)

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

"""The explorers of a fit: one for images, and one for a video or audio."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as w

from mmlab.analysis.budget import Fit, fit_of
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.memory import Memory
from mmlab.core.case import Case, spread
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding, not_checked
from mmlab.core.media import Image, Medium
from mmlab.core.messages import counted, join, say
from mmlab.core.request import Request, user_turn
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.widgets.call import Call, api
from mmlab.widgets.controls import button, field, number_in, reveal, row
from mmlab.widgets.drag import DragMap
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import Inputs, findings_of, pasted_case
from mmlab.widgets.photo_sizes import PhotoSizes
from mmlab.widgets.server_controls import ServerControls

_LIMITS = ("gpu", "max_num_batched_tokens", "max_model_len")


def _without_control(request: Request, clips: Sequence[Medium] = ()) -> list[Finding]:
    """Return a finding for the parts of a request that change its cost and have no control."""
    pieces = [name for name in ("mm_processor_kwargs", "media_io_kwargs") if request.option(name)]
    pieces += dict.fromkeys(clip.modality for clip in clips)
    if not pieces:
        return []
    what = say("explorer.no-control", pieces=join(pieces, ", "))
    return [not_checked(what, fix=say("explorer.use-diagnose"))]


class _FitExplorer(Explorer):
    def __init__(self, fit: Fit, *shown: str) -> None:
        super().__init__(fit)
        self._server = ServerControls(self, fit.deployment, *_LIMITS, *shown)
        self._text_tokens = self.add("text_tokens", field("text tokens", sum(fit.gaps), 170))
        self._settings_row = row(*self._server.settings, self._text_tokens)
        self.keep_findings([*fit.findings, *_without_control(fit.request)])

    def _api(self, function: str, *positional: Any, **named: Any) -> Call:
        named |= self._server.arguments() | {"text_tokens": number_in(self._text_tokens) or 0}
        return api(function, *positional, self._server.model.value, **named)


class BudgetExplorer(_FitExplorer):
    def __init__(self, fit: Fit, plot: str | None = "map") -> None:
        super().__init__(fit, "flags", "transformers", "offline")
        self._photos = PhotoSizes(self, fit.images, fit.focus)
        inputs = Inputs(self, self._take)
        self._resize = self.controls["take_size"] = button("", lambda: self.act(self._use_size))
        self._set = self.controls["take_flags"] = button("", lambda: self.act(self._use_flags))
        self._map: DragMap | None = None
        self._live = w.VBox()
        self.page.when_loaded(self._go_live)
        view, self.memory = self.view(plot), self.view(plot and "memory", lead=0)
        self.quick(lambda: self._api("budget", self._photos.argument()), view)
        self.quick(self._memory_call, self.memory)
        self.lay_out(
            inputs.widget,
            inputs.paste_row(),
            self._photos.widget,
            self._server.model_row,
            self._settings_row,
            self.note,
            self._live,
            row(self._resize, self._set),
            view.widget,
            self.memory.widget,
        )

    def _go_live(self) -> None:
        self._map = DragMap(lambda size: self.act(lambda: self._photos.resize(size)))
        self.refresh()
        self._live.children = [self._map]

    def _memory_call(self) -> Call:
        return self._api("memory", images=self._photos.argument())

    def _refreshed(self) -> None:
        fit = None if self.is_stale else self.result
        sizes = fit and (fit.scaled_sizes or fit.nearest_sizes)
        reveal(self.memory.widget, fit and fit.deployment.gpu)
        reveal(self._live, fit)
        reveal(self._resize, sizes)
        reveal(self._set, fit and fit.flags)
        if fit is None:
            return
        self._photos.follow(fit.images)
        if sizes:
            self._resize.description = "Resize to {}×{}".format(*sizes[fit.focus])
        if fit.flags:
            self._set.description = f"Set {fit.deployment.spell(fit.flags)}"
        if self._map:
            self._map.show(fit, self._photos.chosen, self._photos.photo, self._server.arguments())

    def _use_size(self) -> None:
        for index, size in enumerate(self.result.scaled_sizes or self.result.nearest_sizes or ()):
            self._photos.resize(size, index)

    def _use_flags(self) -> None:
        self._server.load(self._server.deployment().changed(**self.result.flags or {}))

    def _take(self, photos: Sequence[Image], texts: Sequence[str]) -> str:
        if not texts:
            return self._take_photos(photos)
        case, notes = pasted_case(texts)
        case = replace(case, deployment=self._server.complete(case.deployment))
        findings = list(findings_of(case))
        if case.request:
            note = self._take_request(case, case.request, photos)
            findings += _without_control(case.request, case.request.clips)
        else:
            note = self._take_photos(photos) if photos else "The images stay."
        self._server.load(case.deployment)
        self.keep_findings(findings)
        return f"{note} {self._server.describe()} {notes}"

    def _take_photos(self, photos: Sequence[Image]) -> str:
        if self._photos.has_urls:
            self._photos.fill(photos)
        else:
            self._photos.load(photos)
        names = ", ".join(f"{photo.name} ({photo})" for photo in photos)
        return f"Loaded {names}. The request has {counted(len(self._photos), 'image')}."

    def _take_request(self, case: Case, request: Request, photos: Sequence[Image]) -> str:
        if not request.images and not photos:
            raise MmlabError("That request has no image. Use mmlab.diagnose to check it.")
        text_tokens = sum(require_counts(simulate(case)).gaps)
        self._text_tokens.value = str(text_tokens)
        self._photos.load(request.images or [Image()])
        self._photos.fill(photos)
        images = counted(len(request.images), "image")
        note = f"The pasted request has {images} and {text_tokens} tokens of text."
        if unused := [*request.options, *request.unjudged]:
            note += f" Not used here: {', '.join(unused)}; mmlab.diagnose checks the whole request."
        return note


def _as_argument(medium: Medium) -> str:
    size = f"{medium.width}x{medium.height}" if isinstance(medium, Image) else medium.spelled
    return medium.path or size or ""


class VideoExplorer(_FitExplorer):
    def __init__(self, fit: Fit, plot: str | None = "frames") -> None:
        super().__init__(fit, "media_io_kwargs")
        self._media = [_as_argument(medium) for medium in fit.media]
        self._index = fit.costs.index(fit.video_cost) if fit.video_cost else fit.focus
        hint = "a path, or 1280x720x900@30"
        self._video = self.add("video", field("video", self._media[self._index], 420, hint))
        view = self.view(plot)
        self.quick(self._call, view)
        rows = row(self._video), self._server.model_row, self._settings_row
        self.lay_out(*rows, self.note, view.widget)

    def _call(self) -> Call:
        media = list(self._media)
        media[self._index] = self._video.value.strip().strip("\"'")
        return self._api("budget", media[0] if len(media) == 1 else media)


def explore_fit(fit: Fit, **options: Any) -> Explorer:
    return (VideoExplorer if fit.clips else BudgetExplorer)(fit, **options)


def explore_server(result: BudgetMap | Memory, **options: Any) -> Explorer:
    """Explore one image on the server of a map or of a memory layout."""
    text_tokens, findings = 100, result.findings
    if isinstance(result, BudgetMap):  # what fails only at other sizes shows on the explorer's map
        text_tokens = result.text_tokens
        findings = tuple(finding for finding in findings if finding.code not in result.causes)
    case = Case(user_turn(Image(1024, 1024)), result.deployment, gaps=spread(text_tokens, 1))
    return BudgetExplorer(fit_of(require_counts(simulate(case)), findings), **options)

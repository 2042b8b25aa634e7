"""The explorer of a fit: photos and videos against a server's limits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as w

from mmlab.analysis.budget import Fit, VideoFix, fit_of
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.memory import Memory
from mmlab.core.case import Case, spread
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding, headline_findings, not_checked
from mmlab.core.media import Image, Medium
from mmlab.core.messages import counted, join, say
from mmlab.core.releases import find_release
from mmlab.core.request import Request, user_turn
from mmlab.read.media import read_media
from mmlab.show import blocks as b
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.widgets.call import Call, api
from mmlab.widgets.cards import Card, CardList, judge_cards
from mmlab.widgets.controls import choose, field, number_in, remark, row
from mmlab.widgets.drag import HELP, DragMap
from mmlab.widgets.explorer import EmptyInput, Explorer, Fixes
from mmlab.widgets.inputs import Inputs, PastedText, findings_of, pasted_case
from mmlab.widgets.panel import Sheet
from mmlab.widgets.photo_sizes import PhotoSizes
from mmlab.widgets.server_controls import ServerControls
from mmlab.widgets.verdict import advice_blocks, other_findings
from mmlab.widgets.view import Live, Tab

_LIMITS = ("gpu", "tensor_parallel_size", "max_num_batched_tokens", "max_model_len")
_EXAMPLE = Image(1024, 1024)


def _without_control(request: Request) -> list[Finding]:
    """Return a finding for the parts of a request that change its cost and have no control."""
    pieces = [name for name in ("mm_processor_kwargs", "media_io_kwargs") if request.option(name)]
    if not pieces:
        return []
    what = say("explorer.no-control", pieces=join(pieces, ", "))
    return [not_checked(what, fix=say("explorer.use-diagnose"))]


class BudgetExplorer(Explorer):
    def __init__(self, fit: Fit, plot: str | None = "auto") -> None:
        if plot == "auto":
            plot = "frames" if fit.clips else "map"
        super().__init__(fit, plot)
        self._server = ServerControls(self, fit.deployment, *_LIMITS)
        self._text_tokens = self.add("text_tokens", field("tokens of text", sum(fit.gaps), 160))
        self.media = CardList(self, can_choose=True)
        self.media.load(fit.media, fit.focus)
        self._sizes = PhotoSizes(self, self.media, self._rotates)
        inputs = Inputs(self, self._take)
        self.size_map: DragMap | None = None
        self.memory = Sheet(self.page, "bar")
        self._memory_sheets = {
            "memory": self.memory,
            "concurrency": Sheet(self.page, "concurrency"),
        }
        self.view.live["map"] = Live(HELP, self._draw_map)
        for name, title in {"memory": "GPU memory", "concurrency": "Requests at once"}.items():
            sheet = self._memory_sheets[name]
            self.view.extra_tabs[name] = Tab(
                title, partial(self._draw_memory, sheet, sheet.under())
            )
        self.view.advise, self.view.picture.prepare = self._advice, self._for_figure
        self.quick(lambda: self._api("budget", self._sizes.argument()))
        self.keep_findings([*fit.findings, *_without_control(fit.request)])
        self.lay_out(
            row(*inputs.widgets, *inputs.paste_widgets()),
            self.media.widget,
            self._server.row(self._sizes.widgets, [self._text_tokens]),
        )

    @property
    def result(self) -> Any:
        fit = super().result
        return fit if self.is_stale else replace(fit, images=self._sizes.with_pixels(fit.images))

    def _for_figure(self, fit: Fit, kind: str) -> Fit:
        return self.result if kind == "image" else fit  # no other figure shows the pixels

    def _rotates(self) -> bool:
        return find_release(self._server.vllm.value)[0].applies_exif_rotation

    def _api(self, function: str, *positional: Any, **named: Any) -> Call:
        if not self.media.cards:
            raise EmptyInput("Add a photo or a video, or type a size such as 4000x3000.")
        named |= self._server.arguments() | {"text_tokens": number_in(self._text_tokens) or 0}
        return api(function, *positional, self._server.model.value, **named)

    def _refreshed(self) -> None:
        fit = None if self.is_stale else self.view.result
        cards = dict(enumerate(self.media.cards))
        judge_cards(cards, fit and fit.deployment, fit, text_tokens=sum(fit.gaps) if fit else 0)
        self._sizes.show()
        if any(card.medium.modality == "video" for card in self.media.cards):
            self._server.show("media_io_kwargs")

    def _draw_map(self) -> DragMap | None:
        card = self.media.chosen
        if card is None or not isinstance(card.medium, Image):
            return None
        if self.size_map is None:
            self.size_map = DragMap(lambda size: self.act(lambda: self._sizes.resize(size)))
        self.size_map.show(
            self.view.result,
            self.media.cards.index(card),
            card,
            self._sizes.received(card.medium),
            self._server.arguments(),
        )
        return self.size_map

    def _draw_memory(self, sheet: Sheet, widget: Any) -> Any:
        if not self.view.result.deployment.gpu:
            return w.HTML(remark("Choose a GPU above to see its memory."))
        call = partial(self._api, "memory", images=self._sizes.argument())
        self._fill(sheet, call, "Cannot show this")
        return widget

    def _saved_panels(self) -> str:
        sheet = self._memory_sheets.get(self.view.tabs.value)
        if sheet and not self.is_stale and self.view.result.deployment.gpu:
            return self.view.saved_verdict() + sheet.saved()
        return super()._saved_panels()

    # The fixes that the fit has calculated, as buttons.

    def _advice(self, fit: Fit) -> list[b.Block]:
        has_buttons = self._fixes_for(fit) and len(headline_findings(fit.findings)) == 1
        return other_findings(fit) if has_buttons else advice_blocks(fit)

    def _fixes_for(self, fit: Fit) -> Fixes:
        if not fit.errors or fit.errors[0].code != fit.verdict.cause:
            return {}  # they would be for another fault than the headline's
        fixes: dict[str, Any] = {}
        if fit.flags:
            label = f"Serve with {fit.deployment.spell(fit.flags)}"
            fixes["take_flags"] = label, partial(self._use_flags, fit.flags)
        if resized := self._resized_by_fix(fit):
            (card, (width, height)), *others = resized.items()
            what = f" {card.medium.name}" if len(fit.images) > 1 and card.medium.name else ""
            label = (
                f"Resize {len(resized)} photos" if others else f"Resize{what} to {width}×{height}"
            )
            fixes["take_size"] = label, partial(self._use_sizes, resized)
        for number, fix in enumerate(fit.video_fixes, 1):
            if fix.flags or fix.media:
                fixes[f"take_video_fix_{number}"] = fix.text, partial(self._use_video_fix, fix)
        if release := fit.next_working_release:
            use_release = partial(choose, self._server.vllm, release)
            fixes["take_release"] = f"Upgrade to vLLM {release}", use_release
        return fixes

    def _resized_by_fix(self, fit: Fit) -> dict[Card, tuple[int, int]]:
        photos = [card for card in self.media.cards if isinstance(card.medium, Image)]
        sizes = fit.scaled_sizes or fit.nearest_sizes or ()
        changes = zip(photos, fit.images, sizes, strict=False)
        return {card: size for card, image, size in changes if size != image.size}

    def _use_sizes(self, sizes: dict[Card, tuple[int, int]]) -> None:
        for card, size in sizes.items():
            self._sizes.resize(size, card)

    def _use_flags(self, flags: dict[str, Any]) -> None:
        self._server.load(self._server.deployment().changed(**flags))

    def _use_video_fix(self, fix: VideoFix) -> None:
        self._use_flags(fix.flags or {})
        for card, medium in zip(self.media.cards, read_media(list(fix.media or ())), strict=False):
            if not isinstance(medium, Image) and medium != card.judged:
                card.put(medium)

    # The reader's own material.

    def _take(self, media: Sequence[Medium], texts: Sequence[PastedText]) -> str:
        if not texts:
            return self.media.add(media)
        case, notes = pasted_case(texts)
        case = replace(case, deployment=self._server.complete(case.deployment))
        findings = list(findings_of(case))
        note = "The paste holds no request, so the photos stay."
        if case.request:
            note = self._take_request(case, case.request, has_more=bool(media))
            findings += _without_control(case.request)
        self._server.load(case.deployment)
        self.keep_findings(findings)
        return f"{note} {self.media.add(media)} {self._server.describe()} {notes}"

    def _take_request(self, case: Case, request: Request, has_more: bool) -> str:
        if not request.media and not has_more:
            raise MmlabError("That request has no image or video. Use mmlab.diagnose to check it.")
        text_tokens = sum(require_counts(simulate(case)).gaps)
        self._text_tokens.value = str(text_tokens)
        self.media.load(request.media)
        media = counted(len(request.media), "item" if request.clips else "image")
        note = f"The pasted request has {media} and {text_tokens} tokens of text."
        if unused := [*request.options, *request.unjudged]:
            note += f" Not used here: {', '.join(unused)}; mmlab.diagnose checks the whole request."
        return note


def _explore_server(
    result: BudgetMap | Memory,
    media: Sequence[Medium],
    findings: tuple[Finding, ...],
    plot: str | None,
) -> Explorer:
    gaps = spread(result.text_tokens, len(media) or 1)
    case = Case(user_turn(*media or [_EXAMPLE]), result.deployment, gaps=gaps)
    explorer = BudgetExplorer(fit_of(require_counts(simulate(case)), findings), plot)
    if not media:
        explorer.note.value = remark(f"The size {_EXAMPLE} is an example. Add your own photos.")
    return explorer


def explore_map(sizes: BudgetMap, plot: str | None = "map") -> Explorer:
    """Explore one image on the server of a map. What fails only at other sizes shows on the map."""
    findings = tuple(finding for finding in sizes.findings if finding.code not in sizes.causes)
    return _explore_server(sizes, (), findings, plot)


def explore_memory(memory: Memory, plot: str | None = "memory") -> Explorer:
    """Explore the media and the server of a memory layout."""
    return _explore_server(memory, (*memory.images, *memory.clips), memory.findings, plot)

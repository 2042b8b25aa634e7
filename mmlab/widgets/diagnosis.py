"""The explorer of a diagnosis: paste, read, verify, probe, report."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import ipywidgets as w

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.errors import MmlabError
from mmlab.core.media import Medium
from mmlab.core.messages import counted, say
from mmlab.read.case import read_case
from mmlab.reports.report import Report, report
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.cards import Card, CardList, card_box, card_face, card_list, judge_cards
from mmlab.widgets.controls import button, choice, field, remark, row, text_in
from mmlab.widgets.explorer import EmptyInput, Explorer
from mmlab.widgets.inputs import Inputs, PastedText, paste_box
from mmlab.widgets.panel import Sheet
from mmlab.widgets.report_panel import CurrentReport, ReportPanel
from mmlab.widgets.spelling import literal, medium_literal
from mmlab.widgets.verdict import advice_blocks
from mmlab.widgets.view import Tab

_HINT = (
    "Paste anything, in any order: a request, a script, a curl or serve command, a manifest, a "
    "log, a whole issue. Nothing that you paste is run."
)
_EXAMPLE = b.Banner(
    "info", "Example", "The box is empty, so this is the diagnosis that the explorer started with."
)
_UNUSED = b.Status("info", "not used: the request lacks no such file")
_SYMPTOMS = {
    "not given": None,
    "the request hangs": "hangs",
    "the output is empty": "empty",
    "the output repeats": "repeats",
}
_FIRST_RUN = "The first run downloads a few gigabytes."
_MOST_PASTED_CARDS = 12  # more are only listed under Details
_MAX_LITERAL_LENGTH = 200_000
_VERSIONS = {"vllm": "vLLM", "transformers": "transformers", "gpu": "GPU"}


def _findings(diagnosis: Diagnosis) -> list[tuple[str, ...]]:
    return [
        (finding.code, finding.message, finding.evidence, finding.fix)
        for finding in diagnosis.findings
    ]


def _call_for(diagnosis: Diagnosis) -> Call | None:
    """Return a call that gives this diagnosis again, if there is one. Its log is not kept."""
    deployment = diagnosis.deployment
    call = api(
        "diagnose",
        diagnosis.request and literal(diagnosis.request, "explorer.result.request"),
        serve=deployment.command() if deployment.model else None,
        symptom=diagnosis.symptom,
        **{name: getattr(deployment, name) for name in _VERSIONS},
    )
    try:
        again = call.run()
    except MmlabError:
        return None
    return call if _findings(again) == _findings(diagnosis) else None


def _advice(diagnosis: Diagnosis) -> list[b.Block]:
    """Return the fix, and then what was understood, which the reader should check."""
    reading = takewhile(lambda block: isinstance(block, b.Line), blocks_of(diagnosis))
    lines = [f"{line.label}: {line.text}" for line in reading if isinstance(line, b.Line)]
    return [*advice_blocks(diagnosis), *([b.Small(". ".join(lines))] if lines else [])]


def _cards_for_gaps(paste: Any, cards: Sequence[Card]) -> list[Card | str]:
    """Return a card for each medium that the paste's request lacks, or else that medium's URL."""
    case = read_case(paste, images=[], forgiving=True)
    if case.request is None or say("paste.media-after-text") in case.reading.assumed:
        return list(cards)  # they make a request of their own
    if not case.request.messages and not case.request.media:
        return list(cards)  # they go beside a raw prompt
    left, chosen = list(cards), []
    for missing in (medium for medium in case.request.media if not medium.known):
        card = next((card for card in left if card.medium.modality == missing.modality), None)
        left = [other for other in left if other is not card]
        chosen.append(card or missing.url or f"data:{missing.modality}/any;base64,...")
    return chosen if len(left) < len(cards) else []


def _positions(cards: Sequence[Card], media: Sequence[Medium]) -> dict[int, Card]:
    """Return the cards by their positions among a request's media, which may hold others too."""
    positions: dict[int, Card] = {}
    for position, medium in enumerate(media):
        card = cards[len(positions)] if len(positions) < len(cards) else None
        if card and (medium.name, medium.size_only()) == (card.medium.name, card.judged):
            positions[position] = card
    return positions


class DiagnosisExplorer(Explorer):
    """Shows the diagnosis that it was given until the reader pastes or uploads their own."""

    def __init__(self, diagnosis: Diagnosis, plot: str | None = "fault") -> None:
        super().__init__(diagnosis, plot)
        self._first_call = _call_for(diagnosis)
        self._shows_example = True
        self._texts: dict[PastedText, Any] = {}  # the uploaded text files, each with its card
        self._other_cards, self._media = card_list(), CardList(self, can_choose=False)
        self._used: list[Card | str] = []
        self._pasted: dict[int, Card] = {}  # by position among the request's media
        self._gaps_of: object = None
        self._box = self.add("paste", paste_box(_HINT, 4))
        known = [self.add("model", field("model", "", 215, "from the paste"))]
        known += [
            self.add(name, field(label, "", 105 + 7 * len(label), "from the paste"))
            for name, label in _VERSIONS.items()
        ]
        symptom = self.add("symptom", choice("symptom", _SYMPTOMS, None, 195))
        diagnose = button("Diagnose", self.changed, button_style="primary")
        inputs = Inputs(self, self._take)
        self.view.advise = _advice
        self._add_tabs()
        self.quick(self._call)
        self.lay_out(
            row(self._box, w.VBox([diagnose, *inputs.widgets])),
            row(*known, symptom),
            row(self._media.widget, self._other_cards),
        )

    def _add_tabs(self) -> None:
        self._run, self._probed = Sheet(self.page), Sheet(self.page)
        self._attachment = ReportPanel(self)
        purpose = "Run the request on the real vLLM release, without a GPU."
        verify = self.slow("Verify", purpose, self._verify, self._run)
        real_run = self._run.under(row(verify, w.HTML(remark(f"{purpose} {_FIRST_RUN}"))))
        self._url = self.add("url", field("server URL", "", 340, "http://localhost:8000"))
        purpose = "Ask whether the server is healthy, overloaded, frozen or starved."
        probe = self.slow("Probe", purpose, self._probe, self._probed)
        server = self._probed.under(row(self._url, probe, w.HTML(remark(purpose))))
        write = self.slow("Report", "Write the bug report", self._attach, self._attachment)
        attachment = w.VBox([row(*self._attachment.choices, write), self._attachment.body])
        self.view.extra_tabs |= {
            "verify": Tab("Check on real vLLM", lambda: real_run),
            "probe": Tab("Check my server", lambda: server, needs_result=False),
            "report": Tab("Write a bug report", lambda: attachment),
        }

    @property
    def result(self) -> Any:
        """The diagnosis on the screen. It is never an earlier one, which a report might publish."""
        if self.is_stale:
            raise MmlabError("There is no diagnosis of this input. See the explorer's message.")
        return super().result

    def report(self, **options: Any) -> CurrentReport:
        """Return a report that follows this explorer. It takes the options of `mmlab.report`.

        It saves the diagnosis that is on the screen at that moment, even after a later paste, and
        the probe if there is one.
        """

        def make_report() -> Report:
            with self._lock:  # a paste may still be being diagnosed on another thread
                results = [self.result, *(named.value for named in self._current_probe())]
            return report(*results, **options)

        return CurrentReport(make_report)

    def _take(self, media: Sequence[Medium], texts: Sequence[PastedText]) -> str:
        for pasted in texts:
            lines = counted(len(pasted.text.splitlines()), "line")
            face = w.HTML(card_face(pasted.name, f"{lines}, read with the paste", None))
            remove = button("Remove", partial(self._remove_text, pasted))
            self._texts[pasted] = card_box(face, buttons=[remove])
        for medium in media:
            self._media.append(medium)  # each is for one URL, so none takes another's place
        return ""

    def _remove_text(self, removed: PastedText) -> None:
        self._texts.pop(removed, None)
        self.changed()

    @property
    def pastes(self) -> list[str]:
        return list(filter(None, (text_in(self._box), *(pasted.text for pasted in self._texts))))

    def _has_own_input(self) -> bool:
        return bool(self.pastes or self._media.cards)

    def _call(self) -> Call | Named:
        stated = {name: text_in(self.controls[name]) for name in ("model", *_VERSIONS)}
        stated = {name: value for name, value in stated.items() if value}
        if symptom := self.controls["symptom"].value:
            stated["symptom"] = symptom
        if self._has_own_input():
            self._shows_example = False
            return self._own_call(stated)
        if not self._shows_example:
            raise EmptyInput("Paste a request, a command or a log into the box, or add a file.")
        if call := self._first_call:
            return api("diagnose", *call.positional, **call.named | stated)
        if stated:
            raise MmlabError("The first diagnosis did not keep all of its input. Paste it again.")
        return Named("explorer.result", self._start)

    def _own_call(self, stated: dict[str, Any]) -> Call:
        pastes = [
            text if len(text) < _MAX_LITERAL_LENGTH else Named(f"explorer.pastes[{number}]", text)
            for number, text in enumerate(self.pastes)
        ]
        cards = self._media.cards
        if self._gaps_of != (self.pastes, cards):
            self._used = _cards_for_gaps(self.pastes, cards) if pastes and cards else list(cards)
            self._gaps_of = self.pastes, list(cards)
        for card in cards:
            card.reread()
        images = [
            medium_literal(given.medium) if isinstance(given, Card) else given
            for given in self._used
        ]
        paste = pastes[0] if len(pastes) == 1 else pastes or None
        return api("diagnose", paste, images=images or None, **stated)

    def _list_pasted(self, media: dict[int, Medium]) -> None:
        """Give the media inside the paste cards too. Only editing the paste removes them."""
        media = media if len(media) <= _MOST_PASTED_CARDS else {}
        if media != {at: card.medium for at, card in self._pasted.items()}:
            self._pasted = {at: Card(medium, remove=None) for at, medium in media.items()}
        pasted = (card.widget for card in self._pasted.values())
        self._other_cards.children = [*pasted, *self._texts.values()]

    def _refreshed(self) -> None:
        if self._shows_example and not self.is_stale:
            self.view.say(_EXAMPLE)
        diagnosis = None if self.is_stale else self.result
        used = [card for card in self._used if isinstance(card, Card) and card in self._media.cards]
        request = diagnosis and diagnosis.request
        media = request.media if request else ()
        positions = _positions(used, media)
        self._list_pasted({at: medium for at, medium in enumerate(media) if at not in positions})
        judge_cards(
            positions | self._pasted, diagnosis and diagnosis.deployment, diagnosis, request
        )
        for card in self._media.cards:
            if card not in positions.values():
                card.describe(str(card.medium), diagnosis and _UNUSED)

    def _verify(self) -> Call:
        if self.result.request is None:
            raise MmlabError("A real run needs a request. Paste one.")
        return api("verify", self._call())

    def _probe(self) -> Call:
        """Probe with the reader's own request, if there is one, and never with the example's."""
        url = text_in(self._url)
        if not url:
            raise MmlabError("Type your server's URL. If it needs a key, set VLLM_API_KEY.")
        if not self._has_own_input() or self.is_stale or self.result.request is None:
            return api("probe", url)
        deployment = self.result.deployment
        has_command = bool(self.result.reading and self.result.reading.launcher != "other")
        return api(
            "probe",
            url,
            Named("explorer.result.request", self.result.request),
            serve=Named("explorer.result.deployment", deployment) if has_command else None,
            gpu=deployment.gpu,
        )

    def _current_probe(self) -> list[Named]:
        return [Named("probe", self._probed.result)] if self._probed.is_current else []

    def _attach(self) -> Call:
        results = [Named("diagnosis", self.result), *self._current_probe()]
        # A real run is of the whole request, so it does not go with a shrunk one.
        if self._run.is_current and not self._attachment.shrinks:
            results.append(Named("run", self._run.result))
        return self._attachment.call_for(results)

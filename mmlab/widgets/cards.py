"""The one way in which explorers list photos and videos: a card each, with its own verdict."""

import base64
import html
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ipywidgets as w

from mmlab.core.case import Case, spread
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image, Medium
from mmlab.core.request import Request, user_turn
from mmlab.core.result import CaseResult
from mmlab.core.trace import Trace
from mmlab.read.media import READERS
from mmlab.show import blocks as b
from mmlab.show.verdict import cause_status, earned
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.simulate.simulation import Simulation
from mmlab.widgets.controls import button, reveal, set_class
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.spelling import is_placeholder, is_sample, to_jpeg, version_of

_THUMBNAIL_SIDE = 96
_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")
# An engine's flags are not known, and these causes depend on the model alone.
_MODEL_CAUSES = ("modality-unsupported", "image-size-rejected")


def card_box(*widgets: Any, buttons: Sequence[Any]) -> Any:
    return w.HBox([*widgets, w.VBox(buttons)]).add_class("mmlab-card")


def card_list() -> Any:
    layout = {"flex_flow": "row wrap", "align_items": "center"}
    return w.HBox(layout=layout).add_class("mmlab-cards")


def card_face(name: str, facts: str, status: b.Status | None, picture: str = "") -> str:
    verdict = f'<div class="mmlab-{status.tone}">{html.escape(str(status))}</div>' if status else ""
    return (
        f'<div class="mmlab-medium tex2jax_ignore mathjax_ignore">{picture}<div>'
        f"<div><b>{html.escape(name)}</b></div><div>{html.escape(facts)}</div>{verdict}</div></div>"
    )


class Card:
    """A photo, a video or an audio clip, which can be removed and perhaps chosen."""

    def __init__(
        self,
        medium: Medium,
        remove: Callable[["Card"], None] | None,
        choose: Callable[["Card"], None] | None = None,
        buttons: Sequence[Any] = (),
    ) -> None:
        self._case: Case | None = None
        self._simulation: Simulation | None = None
        self._face = w.HTML()
        self._cover = button("", lambda: choose and choose(self)).add_class("mmlab-cover")
        self.remove = button("Remove", lambda: remove and remove(self))
        reveal(self.remove, remove)
        covers = [self._cover] if choose else []
        self.widget = card_box(self._face, *covers, buttons=[*buttons, self.remove])
        set_class(self.widget, "mmlab-narrow", bool(remove) and not buttons)
        self.put(medium)

    def put(self, medium: Medium) -> None:
        self.medium = medium
        self.size: tuple[int, int] | None = None  # to which the reader has resized a photo
        self.version, self._picture = None, ""
        with suppress(MmlabError):  # the call says so if the file is gone or damaged
            self.version = version_of(medium.path) if medium.path else None
            if isinstance(medium, Image) and medium.has_pixels:
                jpeg = base64.b64encode(to_jpeg(medium.pixels(_THUMBNAIL_SIDE))).decode()
                self._picture = f'<img alt="" src="data:image/jpeg;base64,{jpeg}">'
        self._cover.description = self._cover.tooltip = f"Show {self.name}"
        self.describe(str(medium), None)

    def reread(self) -> bool:
        """Read the file again if it was overwritten, and return whether it was."""
        path = self.medium.path
        if not path or version_of(path) == self.version:
            return False
        self.put(READERS[self.medium.modality](path))
        return True

    @property
    def name(self) -> str:
        medium = self.medium
        if is_sample(medium):
            return f"Example: {medium.name}"
        if not is_placeholder(medium):
            return medium.name or medium.modality
        return f"{medium.modality.title()}, {'size' if medium.known else 'URL'} only"

    @property
    def judged(self) -> Medium:
        """The medium as it is sent, but without its file."""
        return Image(*self.size) if self.size else self.medium.size_only()

    def simulated(self, case: Case) -> Simulation | None:
        """Return the case's simulation, or None if its medium cannot be counted."""
        if case != self._case:
            self._case, self._simulation = case, None
            with suppress(MmlabError):
                simulation = simulate(case)
                is_refused = simulation.cause in _MODEL_CAUSES
                self._simulation = simulation if is_refused else require_counts(simulation)
        return self._simulation

    def describe(self, facts: str, status: b.Status | None) -> None:
        self.status = status
        name = f"{self.name}, resized" if self.size and self._picture else self.name
        self._face.value = card_face(name, facts, status, self._picture)

    def mark(self, is_chosen: bool, has_others: bool) -> None:
        set_class(self.widget, "mmlab-chosen", is_chosen and has_others)
        reveal(self._cover, has_others)


def place(
    medium: Medium, cards: Sequence[Card], append: Callable[[Medium], Card]
) -> tuple[Card, str]:
    """Put a new medium among the cards, and return its card and a note on what happened.

    It takes the place of a URL. A file also takes that of an example or of a bare size.
    """
    name = f"{medium.name} ({medium})" if medium.name else f"The {medium.modality} {medium}"
    alike = [card for card in cards if card.medium.modality == medium.modality]
    for card in alike:
        paths = card.medium.path, medium.path
        if all(paths) and len(set(map(os.path.abspath, paths))) == 1 and card.reread():
            return card, f"{name} was read again."
    free = [card for card in alike if not card.medium.known]
    if not is_placeholder(medium):
        free += [card for card in alike if is_placeholder(card.medium)]
    if not free:
        return append(medium), f"{name} was added."
    old = free[0].medium
    free[0].put(medium)
    replaced = "the example" if is_sample(old) else f"the size {old}" if old.known else "a URL"
    return free[0], f"{name} replaces {replaced}."


def _fault_at(index: int, result: CaseResult) -> str | None:
    """Return the code of an error that the whole request has at this medium."""
    trace = result if isinstance(result, Trace) else getattr(result, "trace", None)
    if trace and trace.miss:
        images = [at for at, medium in enumerate(trace.request.media) if isinstance(medium, Image)]
        if images[trace.miss.image] == index:
            return str(trace.cause)
    return next((error.code for error in result.errors if error.image == index), None)


def _status(alone: Simulation, index: int, result: CaseResult | None) -> b.Status | None:
    """Return a medium's own verdict, which neither blames it for another's fault nor hides one."""
    if result is None:
        return cause_status(alone.cause) if alone.cause in _MODEL_CAUSES else None
    if alone.startup.fails or (alone.stop and alone.stop is alone.startup.memory.finding):
        return b.Status("info", "the server does not start")
    status = cause_status(alone.cause or _fault_at(index, result))
    if status.tone == "bad" and not result.errors:  # a diagnosis that lacks the GPU or the release
        return b.Status("warn", f"perhaps {status.text}")
    if status.tone == "good" and result.errors:
        return b.Status("info", "fits on its own")
    return earned(status, result)


def judge_cards(
    cards: Mapping[int, Card],
    deployment: Deployment | None,
    result: CaseResult | None = None,
    request: Request | None = None,
    text_tokens: int = 0,
) -> None:
    """Give each card its tokens and its verdict as the only medium of a request on this server.

    The keys are positions among the result's media. Without a result, as for an engine, a card
    gets a verdict only if the model itself cannot take it.
    """
    options = {name: request.option(name) for name in _MEDIA_OPTIONS if request}
    options = {name: value for name, value in options.items() if value}
    for index, card in cards.items():
        simulation = None
        if deployment and deployment.model and card.judged.known:
            request = user_turn(card.judged, **options)
            simulation = card.simulated(Case(request, deployment, gaps=spread(text_tokens, 1)))
        if simulation is None:
            card.describe(str(card.judged), cause_status("not-checked"))
            continue
        status = _status(simulation, index, result)
        if status is None:
            setting = "with this request's settings" if options else "at the default resolution"
            status = b.Status("info", setting)
        counts = (
            f"{cost.size_text}, {cost.length:,} tokens" for cost in simulation.costs if cost.length
        )
        card.describe(next(counts, str(card.judged)), status)


class CardList:
    """The cards of an explorer that has no text between its media. One of them is `chosen`."""

    def __init__(self, explorer: Explorer, can_choose: bool) -> None:
        self.cards: list[Card] = []
        self.chosen: Card | None = None
        self.widget = card_list()
        self._explorer, self._can_choose = explorer, can_choose

    def load(self, media: Sequence[Medium], chosen: int = 0) -> None:
        self.cards = []
        for medium in media:
            self.append(medium)
        self.choose(self.cards[chosen] if self.cards else None)

    def add(self, media: Sequence[Medium]) -> str:
        notes = []
        for medium in media:
            card, note = place(medium, self.cards, self.append)
            self.choose(card)
            notes.append(note)
        return " ".join(notes)

    def append(self, medium: Medium) -> Card:
        def choose(card: Card) -> None:
            self._explorer.view.redraw()
            self._explorer.act(lambda: self.choose(card))

        def remove(card: Card) -> None:
            self._explorer.act(lambda: self._remove(card))

        self.cards.append(Card(medium, remove, choose if self._can_choose else None))
        self.choose(self.chosen)
        return self.cards[-1]

    def _remove(self, removed: Card) -> None:
        self.cards = [card for card in self.cards if card is not removed]
        self.choose(self.chosen)

    def choose(self, chosen: Card | None) -> None:
        self.chosen = chosen if chosen in self.cards else next(iter(self.cards), None)
        for card in self.cards:
            card.mark(card is self.chosen, self._can_choose and len(self.cards) > 1)
        self.widget.children = [card.widget for card in self.cards]

"""The explorer of a diagnosis: paste, read, verify, report."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.messages import counted
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import button, choice, field, reveal, row, text_in
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import Inputs, paste_box
from mmlab.widgets.report_panel import ReportPanel
from mmlab.widgets.spelling import image_literal, literal

_HINT = (
    "Paste anything, in any order: a request, a script, a curl or serve command, a manifest, a "
    "log, a whole issue. Nothing that you paste is run."
)
_SYMPTOMS = {
    "not given": None,
    "the request hangs": "hangs",
    "the output is empty": "empty",
    "the output repeats": "repeats",
}
_LONGEST_LITERAL = 200_000
_VERSIONS = {"vllm": "vLLM", "transformers": "transformers", "gpu": "GPU"}


def _findings(found: Diagnosis) -> list[tuple[str, ...]]:
    return [(each.code, each.message, each.evidence, each.fix) for each in found.findings]


def _call_for(found: Diagnosis) -> Call | None:
    """The call that gives this diagnosis again. A diagnosis does not keep its log."""
    deployment = found.deployment
    call = api(
        "diagnose",
        found.request and literal(found.request, "explorer.result.request"),
        serve=deployment.command() if deployment.model else None,
        symptom=found.symptom,
        **{name: getattr(deployment, name) for name in _VERSIONS},
    )
    try:
        again = call.run()
    except MmlabError:
        return None
    return call if _findings(again) == _findings(found) else None


class DiagnosisExplorer(Explorer):
    """It shows the diagnosis that it was given until the reader gives anything of their own."""

    def __init__(self, found: Diagnosis) -> None:
        super().__init__(found)
        self._first_call = _call_for(found)
        self._texts: list[str] = []
        self._photos: list[Image] = []
        self._box = self.controls["paste"] = self.add("request", paste_box(_HINT, 7))
        # A program may fill these; they show once it does.
        self._apart = [self.add(name, paste_box("", 2)) for name in ("serve", "log")]
        known = [self.add("model", field("model", "", 220))]
        known += [self.add(name, field(label, "", 170)) for name, label in _VERSIONS.items()]
        symptom = self.add("symptom", choice("What do you see?", _SYMPTOMS, None, 290))
        inputs = Inputs(self, self._take)
        self._source = w.HTML()
        self._forget = self.controls["forget"] = button("Drop the files", self._drop_files)
        view, self._run = self.view("fault"), self.view("runs", lead=1)
        self._attachment = ReportPanel(self)
        self.quick(self._call, view)
        self.lay_out(
            row(self._box),
            *map(row, self._apart),
            row(button("Diagnose", self.changed, button_style="primary"), inputs.widget),
            row(w.Label("If the paste does not say:"), symptom),
            row(*known),
            row(self._source, self._forget),
            self.note,
            view.widget,
            row(
                self.slow("Verify", self._verify, self._run),
                self.slow("Report", self._attach, self._attachment),
                self._attachment.choices,
            ),
            self.progress,
            self._run.widget,
            self._attachment.widget,
        )

    def _take(self, photos: Sequence[Image], texts: Sequence[str]) -> str:
        self._photos += photos
        self._texts += texts
        return ""

    def _drop_files(self) -> None:
        self._photos, self._texts = [], []
        self.changed()

    @property
    def pastes(self) -> list[str]:
        return list(filter(None, (text_in(self._box), *self._texts)))

    def _own(self) -> bool:
        return bool(self.pastes or self._photos or any(map(text_in, self._apart)))

    def _call(self) -> Call | Named:
        stated = {name: text_in(self.controls[name]) for name in ("model", *_VERSIONS)}
        stated = {name: value for name, value in stated.items() if value}
        if symptom := self.controls["symptom"].value:
            stated["symptom"] = symptom
        if self._own():
            return self._own_call(stated)
        if call := self._first_call:
            return api("diagnose", *call.positional, **call.named | stated)
        if stated:
            raise MmlabError("The first diagnosis read a log, which is not kept. Paste it again.")
        return Named("explorer.result", self._start)

    def _own_call(self, stated: dict[str, Any]) -> Call:
        pastes = [
            text if len(text) < _LONGEST_LITERAL else Named(f"explorer.pastes[{number}]", text)
            for number, text in enumerate(self.pastes)
        ]
        serve, log = map(text_in, self._apart)
        images = [image_literal(photo) for photo in self._photos]
        paste = pastes[0] if len(pastes) == 1 else pastes or None
        return api("diagnose", paste, serve=serve, log=log, images=images or None, **stated)

    def _refreshed(self) -> None:
        for box in self._apart:
            reveal(box, box.value)
        files = [photo.name for photo in self._photos]
        files += [f"a text of {counted(len(text.splitlines()), 'line')}" for text in self._texts]
        said = f"Files read with the paste: {', '.join(files)}." if files else ""
        if not self._own():
            said = "Below is the diagnosis that you started from. A paste replaces all of it."
        self._source.value = to_html([b.Small(said)]) if said else ""
        reveal(self._forget, files)

    def _found(self) -> Call | Named:
        if self.is_stale:
            raise MmlabError("There is no diagnosis yet. See the message above.")
        return self._call()

    def _verify(self) -> Call:
        found = self._found()
        if self.result.request is None:
            raise MmlabError("A real run needs a request. Paste one.")
        return api("verify", found)

    def _attach(self) -> Call:
        self._found()
        results = [Named("found", self.result)]
        if self._run.call and not self._run.is_stale:
            results.append(Named("run", self._run.result))
        return self._attachment.call_for(results)

"""The explorer of a diagnosis: paste, read, verify, probe, report."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as w

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.messages import counted
from mmlab.reports.report import ENDINGS, Report, report, size_warning
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import button, choice, field, remark, reveal, row, text_in, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import Inputs, paste_box
from mmlab.widgets.spelling import image_literal, literal
from mmlab.widgets.view import Panel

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


class _ReportPanel(Panel):
    """A report's download, under all the free text that it would publish."""

    def __init__(self, explorer: Explorer) -> None:
        super().__init__(explorer.page)
        explorer.add_panel(self)
        self._ending = explorer.add("ending", choice("report format", ENDINGS, ".zip", 180))
        self._shrink = explorer.add("shrink", tick("shrink the request", False))
        self._keep_text = explorer.add("keep_text", tick("keep my text", False))
        self._keep_images = explorer.add("keep_images", tick("keep my images", False))
        self.choices = row(self._ending, self._shrink, self._keep_text, self._keep_images)
        self._preview = w.HTML()
        self._file = ("", b"")
        self.body.children = [self._preview, self.download.widget]

    @property
    def shrinks(self) -> bool:
        return bool(self._shrink.value)

    def call_for(self, results: Sequence[Named]) -> Call:
        """Return the call for a report."""
        shrink, ending = self._shrink.value, self._ending.value
        call = api(
            "report",
            *results,
            shrink=shrink or None,
            keep_text=self._keep_text.value or None,
            keep_images=self._keep_images.value or None,
        )
        return Named("panel", self).call("with_file", call, ending)

    def with_file(self, report: Report, ending: str) -> Report:
        self._file = (f"mmlab-report{ending}", report.to_bytes(ending))
        return report

    def _draw(self) -> None:
        blocks = self.result.review_blocks()
        if warning := size_warning(self._file[1]):
            blocks.append(b.Banner("warn", "Too large", warning))
        self._preview.value = to_html(blocks)

    def _set_stale(self, is_stale: bool) -> None:
        super()._set_stale(is_stale)
        if not is_stale:
            self.download.offer(*self._file)

    def saved(self) -> str:
        return ""


class CurrentReport:
    """Acts as a report that is made again each time it is used, so it is never out of date."""

    def __init__(self, make_report: Callable[[], Report]) -> None:
        self._make_report = make_report

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # IPython looks for its display methods
            raise AttributeError(name)
        return getattr(self._make_report(), name)

    def __repr__(self) -> str:
        return repr(self._make_report())

    def _repr_html_(self) -> str:
        return self._make_report()._repr_html_()


class DiagnosisExplorer(Explorer):
    """Shows the diagnosis that it was given until the reader pastes or uploads their own."""

    def __init__(self, diagnosis: Diagnosis, plot: str | None = "fault") -> None:
        super().__init__(diagnosis)
        self._first_call = _call_for(diagnosis)
        self._texts: list[str] = []
        self._photos: list[Image] = []
        self._box = self.add("paste", paste_box(_HINT, 7))
        known = [self.add("model", field("model", "", 220))]
        known += [self.add(name, field(label, "", 170)) for name, label in _VERSIONS.items()]
        symptom = self.add("symptom", choice("symptom", _SYMPTOMS, None, 240))
        inputs = Inputs(self, self._take)
        self._source = w.HTML()
        self._forget = self.controls["forget"] = button("Remove the files", self._drop_files)
        view, self._run = self.view(plot), self.view("runs", lead=1)
        self._url = self.add("url", field("server URL", "", 340, "http://localhost:8000"))
        self._probed = self.view("counters", lead=1)
        self._attachment = _ReportPanel(self)
        self.quick(self._call, view)
        self.lay_out(
            row(self._box),
            row(button("Diagnose", self.changed, button_style="primary"), inputs.widget),
            w.HTML(remark("These boxes are optional, and they override the paste.")),
            row(*known, symptom),
            row(self._source, self._forget),
            self.note,
            view.widget,
            row(self._url, self.slow("Probe", self._probe, self._probed)),
            self._probed.widget,
            self._attachment.choices,
            row(
                self.slow("Verify", self._verify, self._run),
                self.slow("Report", self._attach, self._attachment),
            ),
            self.progress,
            self._run.widget,
            self._attachment.widget,
        )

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

    def _has_own_input(self) -> bool:
        return bool(self.pastes or self._photos)

    def _call(self) -> Call | Named:
        stated = {name: text_in(self.controls[name]) for name in ("model", *_VERSIONS)}
        stated = {name: value for name, value in stated.items() if value}
        if symptom := self.controls["symptom"].value:
            stated["symptom"] = symptom
        if self._has_own_input():
            return self._own_call(stated)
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
        images = [image_literal(photo) for photo in self._photos]
        paste = pastes[0] if len(pastes) == 1 else pastes or None
        return api("diagnose", paste, images=images or None, **stated)

    def _refreshed(self) -> None:
        files = [photo.name for photo in self._photos]
        files += [f"a text of {counted(len(text.splitlines()), 'line')}" for text in self._texts]
        note = f"Files read with the paste: {', '.join(files)}." if files else ""
        if not self._has_own_input():
            note = "This is the diagnosis that you started with. Paste your own to replace it."
        self._source.value = remark(note)
        reveal(self._forget, files)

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
        is_current = self._probed.call and not self._probed.is_stale
        return [Named("probe", self._probed.result)] if is_current else []

    def _attach(self) -> Call:
        results = [Named("diagnosis", self.result), *self._current_probe()]
        # A real run is of the whole request, so it does not go with a shrunk one.
        if self._run.call and not self._run.is_stale and not self._attachment.shrinks:
            results.append(Named("run", self._run.result))
        return self._attachment.call_for(results)

"""The explorer of the matrix: runs a real release on one of its rows or on the reader's request."""

from contextlib import suppress
from functools import partial
from typing import Any

from mmlab.analysis.matrix import Matrix, matrix_rows
from mmlab.analysis.verify import Verification
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.releases import RELEASES
from mmlab.diagnosis.verdict import input_findings
from mmlab.read.pasted import read_deployment
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import choice, choose, field, row, set_value, text_in
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.server_controls import release_choice
from mmlab.widgets.spelling import literal

_CODE = {"not applied": "released", "applied": "complete"}
_OWN = "your own"


class MatrixExplorer(Explorer):
    """Shows a row's recorded runs, until the reader runs a release or changes the case."""

    def __init__(self, matrix: Matrix, plot: str | None = "matrix") -> None:
        super().__init__(matrix, plot)
        cases = matrix_rows()
        titles = [title for title in matrix.rows if title in cases] or list(cases)
        titles.sort(key=lambda title: bool(cases[title].releases))  # the example bugs come first
        self._case = self.controls["case"] = choice("case", [*titles, _OWN], titles[0], 380)
        self.editor = RequestEditor(self, cases[titles[0]].request, self._adopt)
        releases = {release.name: release.name for release in RELEASES}
        settings = {
            "serve": field("command", "", 600, "vllm serve MODEL ..."),
            "gpu": field("GPU", "", 130),
            "vllm": release_choice(None),
            "transformers": field("transformers", "", 160, "default"),
            "fix": choice("newline patch", _CODE, "released", 210),
            "first": choice("bisect from", {"the oldest": None} | releases, None, 180),
        }
        serve, gpu, vllm, *others = (self.add(name, control) for name, control in settings.items())
        verify = self.slow("Verify", "Run the case on this vLLM release", self._verify, self.view)
        bisect = self.slow("Bisect", "Find where the outcome changes", self._bisect, self.view)
        self.view.if_empty = "Press Verify to run this case on a real vLLM release."
        self._load_case()
        self._case.observe(lambda _: self.act(self._load_case), "value")
        self.lay_out(
            row(self._case, vllm, verify, bisect),
            self.editor.widget,
            row(serve, gpu, *others),
        )

    def _set_server(self, deployment: Deployment) -> None:
        self.controls["serve"].value = deployment.command()
        for name in ("gpu", "transformers"):
            set_value(self.controls[name], getattr(deployment, name))

    def _load_case(self) -> None:
        title = self._case.value
        if title == _OWN:
            return
        self.keep_findings(())
        if title in self._start.rows:  # first, since the editor's new cards take longer
            call = Named("mmlab.matrix()", self._start).call("only", title)
            self._slow[self.view] = ("Verify", partial(self._while_unchanged, call))
            self.view.show(recorded := call.run(), call)
            choose(self.controls["vllm"], recorded.failing_release or self.controls["vllm"].value)
        case = matrix_rows()[title]
        self.editor.load(case.request)
        self._set_server(case.deployment)
        self.controls["fix"].value = "released"
        self._loaded = self._inputs()

    def _while_unchanged(self, recorded_row: Call) -> Call:
        if self._inputs() != self._loaded or self.controls["fix"].value != "released":
            raise MmlabError("Only the matrix's own cases have recorded runs.")
        return recorded_row

    def _inputs(self) -> object:
        try:
            return self.editor.request(), self._server()
        except MmlabError:
            return None

    def _refreshed(self) -> None:
        if self._inputs() != self._loaded:
            self._case.value = _OWN
        verified = self.result if isinstance(self.result, Verification) else None
        if verified and not self.is_stale:
            self.editor.judge(verified.deployment, verified)
        else:
            self.editor.judge(self._deployment())

    def _deployment(self) -> Deployment | None:
        with suppress(MmlabError):
            typed = read_deployment(self.controls["serve"].value)
            return typed.changed(vllm=self.controls["vllm"].value)
        return None

    def _adopt(self, case: Case) -> str:
        pasted = case.deployment
        self.keep_findings(input_findings(case))
        model = pasted.model or read_deployment(self.controls["serve"].value).model
        self._set_server(pasted.with_defaults_from(Deployment(model)))
        if pasted.vllm:
            choose(self.controls["vllm"], pasted.vllm)
        return f"It will run on {model}. Flags that the paste does not name are at vLLM's defaults."

    def _server(self) -> dict[str, Any]:
        return {name: text_in(self.controls[name]) for name in ("serve", "gpu", "transformers")}

    def _call(self, function: str, **named: Any) -> Call:
        fix = self.controls["fix"].value
        named["fix"] = None if fix == "released" else fix
        return api(function, literal(self.editor.request()), **self._server(), **named)

    def _verify(self) -> Call:
        return self._call("verify", vllm=self.controls["vllm"].value)

    def _bisect(self) -> Call:
        return self._call("bisect", first=self.controls["first"].value)

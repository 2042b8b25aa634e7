"""The explorer of the matrix: runs a real release on one of its rows or on the reader's request."""

from typing import Any

from mmlab.analysis.matrix import Matrix, matrix_rows
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.releases import RELEASES
from mmlab.diagnosis.verdict import input_findings
from mmlab.read.pasted import read_deployment
from mmlab.widgets.call import Call, api
from mmlab.widgets.controls import choice, choose, field, row, set_value, text_in
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.server_controls import release_choice
from mmlab.widgets.spelling import literal

_CODE = {"none": "released", "the newline patch": "complete"}
_OWN = "your own"


class MatrixExplorer(Explorer):
    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        titles = [title for title, case in matrix_rows().items() if not case.releases]
        self._case = choice("start from", [*titles, _OWN], titles[0], 380)
        self.controls["case"] = self._case
        self.editor = RequestEditor(self, matrix_rows()[titles[0]].request, self._adopt)
        releases = {release.name: release.name for release in RELEASES}
        settings = {
            "serve": field("command", "", 760, "vllm serve MODEL ..."),
            "gpu": field("GPU", "", 160),
            "transformers": field("transformers", "", 190, "default"),
            "vllm": release_choice(None),
            "fix": choice("patch", _CODE, "released", 230),
            "first": choice("bisect from", {"the oldest": None} | releases, None, 200),
        }
        settings_row = row(*(self.add(name, control) for name, control in settings.items()))
        self._load_case()
        self._case.observe(lambda _: self.act(self._load_case), "value")
        view = self.view("runs", lead=1)
        buttons = row(
            self.slow("Verify", self._verify, view), self.slow("Bisect", self._bisect, view)
        )
        self.lay_out(
            self._case,
            self.editor.widget,
            settings_row,
            self.note,
            buttons,
            self.progress,
            view.widget,
        )

    def _set_server(self, deployment: Deployment) -> None:
        self.controls["serve"].value = deployment.command()
        for name in ("gpu", "transformers"):
            set_value(self.controls[name], getattr(deployment, name))

    def _load_case(self) -> None:
        if case := matrix_rows().get(self._case.value):
            self.editor.load(case.request)
            self._set_server(case.deployment)
            self._loaded = self._inputs()
            self.keep_findings(())

    def _inputs(self) -> object:
        try:
            return self.editor.request(), self._server()
        except MmlabError:
            return None

    def _refreshed(self) -> None:
        if self._inputs() != self._loaded:
            self._case.value = _OWN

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

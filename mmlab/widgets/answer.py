"""The explorer of an inspected answer: its tokens beside the page, and branches from them."""

import math
from typing import Any

import anywidget
import ipywidgets as w
import numpy as np
import traitlets

from mmlab.core.errors import MmlabError
from mmlab.generate.engines.base import Engine, require_engine
from mmlab.generate.inspection import Inspection
from mmlab.show import blocks as b
from mmlab.show.inspection import banner, full_gain
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import button, field, number_in, remark, reveal, row, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import to_jpeg
from mmlab.widgets.view import SCRIPTS

_PAGE_SIDE = 1400
_NO_ENGINE = "To go on from another token, pass the engine: mmlab.explore(answer, engine=engine)."


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None  # JSON has no NaN


def _probability(logprob: float | None) -> float | None:
    return None if logprob is None else _finite(math.exp(logprob))


def _answer_data(answer: Inspection) -> dict[str, Any]:
    tokens = [
        {
            "text": token.text,
            "probability": _probability(token.logprob),
            "stop": _finite(token.stop_probability),
            "gain": _finite(token.image_gain),
            "attention": _finite(token.image_attention),
            "alternatives": [
                {
                    "text": other.text,
                    "before": _probability(other.logprob),
                    "after": _probability(other.logprob_after),
                    "chosen": other.id == token.id
                    and (token.id is not None or other.text == token.text),
                }
                for other in token.alternatives
            ],
        }
        for token in answer.tokens
    ]
    data = {"tokens": tokens, "loopStart": answer.loop_start, "weights": b""}
    if answer.weights:  # a byte each is enough, since the page is lit relative to its brightest box
        weights = np.nan_to_num(answer.attention_weights())
        scaled = 255 * weights / weights.max(1, keepdims=True).clip(min=1e-30)
        data["weights"] = scaled.round().astype(np.uint8).tobytes()
    return data | {"repeats": [answer.repeats.start, answer.repeats.stop]}


def _pages(answer: Inspection) -> list[dict[str, Any]]:
    """Return each image with its boxes. An image of a server's answer has none."""
    if not answer.patches:
        known = [image.upright() for image in answer.request.images if image.known]
        return [
            {
                "photo": to_jpeg(image.pixels(_PAGE_SIDE)),
                "size": image.size,
                "count": 0,
                "boxes": [],
            }
            for image in known
        ]
    return [
        {
            "photo": to_jpeg(patches.picture(image, _PAGE_SIDE)),
            "size": (patches.width, patches.height),
            "count": patches.embeddings,
            "boxes": patches.boxes().round(2).tolist(),
        }
        for image, patches in zip(answer.request.images, answer.patches, strict=True)
    ]


class _TokensBesidePage(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "answer.js"
    scene = traitlets.Dict().tag(sync=True)


class AnswerExplorer(Explorer):
    """Shows one answer, or two from the token at which they fork. `result` is the later one."""

    def __init__(
        self, answer: Inspection, engine: Engine | None = None, other: Inspection | None = None
    ) -> None:
        super().__init__(answer)
        if other is not None and not isinstance(other, Inspection):
            raise MmlabError("other must be a result of mmlab.inspect.")
        self._engine = engine and require_engine(engine)
        self._answers = [Named("answer", answer)]
        if earlier := other or answer.parent:
            self._answers.insert(0, Named("other" if other else "answer.parent", earlier))
        self._headline, self._footer = w.HTML(), w.HTML()
        self._live = w.VBox()
        self._script: Any = None
        self._view = self.view("tokens", lead=0)
        self._view.show(answer, self._answers[-1])
        self.controls |= {
            "position": field("put at position", "", 170),
            "token": field("the text", "", 190, "any text"),
            "max_tokens": field("and add at most (tokens)", 40, 240),
            "go on": button("Go on", lambda: self._branch(-1), button_style="primary"),
        }
        names = ("position", "token", "max_tokens", "go on")
        branching = row(*map(self.controls.get, names)) if engine else w.HTML(remark(_NO_ENGINE))
        figures = self.add("figures", tick("show the figures, the table and the code", True))
        self.page.when_loaded(self._add_script)
        self.lay_out(
            self._headline,
            self._live,
            self.progress,
            self.note,
            branching,
            figures,
            self._view.widget,
            self._footer,
        )

    def _add_script(self) -> None:
        self._script = _TokensBesidePage(scene=self._scene())
        self._script.on_msg(self._on_click)
        self._live.children = [self._script]
        self.controls["figures"].value = False

    def _scene(self) -> dict[str, Any]:
        answers = [named.value for named in self._answers]
        first, last = answers[0], answers[-1]
        data = list(map(_answer_data, answers))
        if (first.patches, first.request.images) != (last.patches, last.request.images):
            data[0]["weights"] = b""  # its boxes are not those of the page that is shown
        return {
            "answers": data,
            "fork": last.fork(first),
            "pages": _pages(last),
            "fullGain": full_gain(first),
            "canBranch": self._engine is not None,
        }

    def _on_click(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        token = self._answers[message["answer"]].value.tokens[message["position"]]
        self.controls["position"].value = str(message["position"])
        self.controls["token"].value = token.alternatives[message["alternative"]].text
        self._branch(message["answer"])

    def _branch(self, index: int) -> None:
        """Go on from one of the answers on show, and put the branch beside it."""
        source = self._answers[index]

        def make_branch() -> None:
            call: Call = source.call(
                "branch",
                Named("engine", self._engine),
                number_in(self.controls["position"]),
                self.controls["token"].value,
                max_tokens=number_in(self.controls["max_tokens"]),
            )
            self._runner.report("Generating the branch", None)
            branch = call.run()
            self._answers = [source, Named(repr(call), branch)]
            self._view.show(branch, call)

        key = (source.source, self.controls["position"].value, self.controls["token"].value)
        self._runner.run(key, lambda: self.act(make_branch))
        if self._script is not None:
            self._script.scene = self._scene()
            self._script.send("done")

    def _refreshed(self) -> None:
        shows_figures = self.controls["figures"].value
        self._headline.value = to_html([banner(self.result)])
        self._footer.value = to_html(b.footer(self.result.basis))
        reveal(self._view.widget, shows_figures)
        reveal(self._footer, not shows_figures)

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
from mmlab.show.inspection import full_gain
from mmlab.widgets.call import Named
from mmlab.widgets.controls import field, number_in, remark, row
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.page import SCRIPTS
from mmlab.widgets.runner import in_background
from mmlab.widgets.spelling import to_jpeg
from mmlab.widgets.view import Live

_PAGE_SIDE = 1400
_HELP = "Point at a token to see its alternatives, and the pixels that it attended to."
_IF_IT_LOOPS = "mmlab.triage(engine, request) tells whether the engine or the sampling is to blame."
_IF_IT_LOOPS_ON_AN_IMAGE = (
    "If the image gain falls in the loop, raise the resolution or crop the page before you add a "
    "penalty, which also changes text that rightly repeats."
)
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


def _advice(answer: Inspection) -> list[b.Block]:
    if answer.loop_start is None:
        return []
    return [
        b.Line("Next step", _IF_IT_LOOPS_ON_AN_IMAGE if answer.request.images else _IF_IT_LOOPS)
    ]


class AnswerExplorer(Explorer):
    """Shows one answer, or two from the token at which they fork. `result` is the later one."""

    def __init__(
        self,
        answer: Inspection,
        engine: Engine | None = None,
        other: Inspection | None = None,
        plot: str | None = "tokens",
    ) -> None:
        super().__init__(answer, plot)
        if other is not None and not isinstance(other, Inspection):
            raise MmlabError("other must be a result of mmlab.inspect.")
        self._engine = engine and require_engine(engine)
        self._answers = [Named("answer", answer)]
        if earlier := other or answer.parent:
            self._answers.insert(0, Named("other" if other else "answer.parent", earlier))
        self._script: Any = None
        self.view.advise = _advice
        self.view.live["tokens"] = Live(_HELP, self._draw_script)
        self.view.show(answer, self._answers[-1])
        purpose = "Put the text at that position, and let the model go on from there"
        branching = {
            "position": field("Replace token number", "", 200),
            "token": field("with the text", "", 220, "any text"),
            "max_tokens": field("then max_tokens", 40, 170),
            "go on": self._runner.starter("Generate the branch", purpose, lambda: self._branch(-1)),
        }
        self.controls |= branching | {"stop": self._runner.stop}
        self.lay_out(row(*branching.values()) if engine else w.HTML(remark(_NO_ENGINE)))

    def _draw_script(self) -> Any:
        if self._script is None:
            self._script = _TokensBesidePage()
            self._script.on_msg(self._on_click)
        self._script.scene = self._scene()
        return self._script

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
        in_background(lambda: self._branch(message["answer"]))

    def _branch(self, index: int) -> None:
        """Go on from one of the answers on show, and put the branch beside it."""
        source = self._answers[index]

        position, token, max_tokens = (
            self.controls[name] for name in ("position", "token", "max_tokens")
        )

        def make_branch() -> None:
            self.note.value = ""
            try:
                if (at := number_in(position)) is None:
                    raise MmlabError("Type a token's number, or click one of its alternatives.")
                engine = Named("engine", self._engine)
                call = source.call(
                    "branch", engine, at, token.value, max_tokens=number_in(max_tokens)
                )
                branch = call.run(self._report)
            except KeyboardInterrupt:
                self.note.value = remark("Stopped. The view below has not changed.")
            except Exception as error:
                self._complain("Could not run", error, " The view below has not changed.")
            else:
                with self._lock:
                    self._answers = [source, Named(repr(call), branch)]
                    self.view.show(branch, call)
                    self.refresh()

        self._runner.run((source.source, position.value, token.value), make_branch)

"""The explorer of an engine: a conversation about the user's own photos."""

from mmlab.core.errors import MmlabError
from mmlab.core.facts import sample
from mmlab.core.request import Part, user_turn
from mmlab.generate.engines.base import Engine, Generation
from mmlab.generate.engines.body import body_settings
from mmlab.read.images import read_image
from mmlab.read.request import read_request
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import button, field, number_in, reveal, row, text_in, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.spelling import literal

_IF_FAULTY = (
    "mmlab.triage(engine, request) tells whether the engine or the sampling is to blame, and "
    "mmlab.inspect(engine, request) whether the model still reads the image."
)


def _advice(answer: Generation) -> list[b.Block]:
    text = next(block for block in blocks_of(answer) if isinstance(block, b.Marked))
    if answer.failed or text.status.tone != "bad":
        is_cut_off = answer.finish_reason == "length"
        return [b.Line("Fix", "Raise max_tokens to see the rest.")] if is_cut_off else []
    return [b.Line("Next step", _IF_FAULTY)]


class ConversationExplorer(Explorer):
    def __init__(self, engine: Engine, request: object = None, plot: str | None = "tokens") -> None:
        super().__init__(None, plot)
        self._engine = engine
        example = user_turn(read_image(sample("house.png")), "What colour is the house?")
        self.editor = RequestEditor(self, read_request(request or example))
        settings = {
            "temperature": field("temperature", 0, 135),
            "max_tokens": field("max_tokens", 64, 135),
            "seed": field("seed", "", 95, "0"),
            "logprobs": tick("get each token's probability", True),
        }
        self.view.advise = _advice
        self.view.if_empty = (
            f"There is no answer yet. Press Ask to send this to {engine.basis.model}."
        )
        self._reply = self.controls["reply"] = button(
            "Ask a follow-up",
            lambda: self.act(self._add_reply),
            "Keep the answer in the conversation, and add your next message",
        )
        added = [self.add(name, control) for name, control in settings.items()]
        ask = self.slow("Ask", "Send the conversation to the model", self._call, self.view)
        self.lay_out(self.editor.widget, row(*added, ask, self._reply))

    def _temperature(self) -> float | None:
        text = text_in(self.controls["temperature"])
        try:
            return float(text) if text else None
        except ValueError:
            raise MmlabError(f"temperature must be a number, not {text!r}.") from None

    def _call(self) -> Call:
        request = self.editor.request()
        settings = {
            "temperature": self._temperature(),
            "max_tokens": number_in(self.controls["max_tokens"]),
            "seed": number_in(self.controls["seed"]),
            "logprobs": self.controls["logprobs"].value or None,
        }
        in_body = body_settings(request)
        for name in settings:
            reveal(self.controls[name], name not in in_body)  # the pasted body's value wins
        overrides = {name: value for name, value in settings.items() if name not in in_body}
        return Named("engine", self._engine).call("generate", literal(request), **overrides)

    def _add_reply(self) -> None:
        if self.is_stale:  # as after the first click of a double click
            return
        self.editor.add(Part("text", self.result.text.strip()), "assistant")
        self.editor.add(Part("text", ""), "user")

    def _refreshed(self) -> None:
        self.editor.judge(self._engine.deployment)
        reveal(self._reply, not self.is_stale and self.editor.request().messages)

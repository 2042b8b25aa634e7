"""The explorer of an engine: a conversation about the user's own photos."""

from mmlab.core.errors import MmlabError
from mmlab.core.facts import sample
from mmlab.core.request import Part, user_turn
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.body import body_settings
from mmlab.read.images import read_image
from mmlab.read.request import read_request
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import button, field, number_in, reveal, row, text_in, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.spelling import literal


class ConversationExplorer(Explorer):
    def __init__(self, engine: Engine, request: object = None) -> None:
        super().__init__(None)
        self._engine = engine
        example = user_turn(read_image(sample("house.png")), "What colour is the house?")
        self.editor = RequestEditor(self, read_request(request or example))
        settings = {
            "temperature": field("temperature", 0, 160),
            "max_tokens": field("max_tokens", 64, 160),
            "seed": field("seed", "", 110, "0"),
            "logprobs": tick("each token's probability", True),
        }
        view = self.view("tokens")
        self._reply = self.controls["reply"] = button(
            "Reply", lambda: self.act(self._add_reply), "Keep the answer, and add your next message"
        )
        self.lay_out(
            self.editor.widget,
            row(*(self.add(name, control) for name, control in settings.items())),
            self.note,
            row(self.slow("Ask", self._call, view), self._reply),
            self.progress,
            view.widget,
        )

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
        self.editor.add(Part("text", self.result.text.strip()), "assistant")
        self.editor.add(Part("text", ""), "user")

    def _refreshed(self) -> None:
        reveal(self._reply, not self.is_stale and self.editor.request().messages)

"""The requests that a script sends, and the engines that it starts."""

import builtins
import contextlib
import re
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.request import PROMPT_OPTIONS
from mmlab.core.secrets import is_secret_name
from mmlab.read.bodies import Route
from mmlab.read.curl import parse_body
from mmlab.read.flags import Launch, keyword_flags, launch_of
from mmlab.read.launch import find_launch
from mmlab.read.python.statements import Script
from mmlab.read.python.values import Json, Opaque
from mmlab.read.shell import Shell
from mmlab.read.text import parse_python
from mmlab.read.unknown import shown

_CLIENT = re.compile(r"(?:[cC]ompletions?\.(?:create|acreate|parse|stream)|litellm\.a?completion)$")
_HTTP = ("post", "request", "Request", "urlopen", "stream")
_PROCESSES = ("run", "Popen", "call", "check_call", "check_output", "system")
_BODY_KEYS = {"messages", "prompt", "prompt_token_ids"}
_CLIENT_OPTIONS = ("timeout", "extra_headers", "extra_query", "api_key", "api_base", "base_url")
_CHAT_OPTIONS = (*PROMPT_OPTIONS, "chat_template", "tools", "continue_final_message")
_ONLY_READS = re.compile(r"print|display|copy|dumps?$|process_\w+_info|tqdm")
_LANGCHAIN_ROLES = {"SystemMessage": "system", "HumanMessage": "user", "AIMessage": "assistant"}


@dataclass
class Calls:
    bodies: list[tuple[Any, Route]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)


def _argument(call: Opaque, *names: str, at: int = 0) -> Any:
    positional = call.arguments[at] if len(call.arguments) > at else None
    return next((call.keywords[name] for name in names if name in call.keywords), positional)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _may_change_messages(call: Opaque) -> bool:
    if hasattr(builtins, call.path) or _ONLY_READS.search(call.name) or "logg" in call.path:
        return False
    given = (*call.arguments, *call.keywords.values())
    has_messages = any(isinstance(each, list) and each and _is_message(each[0]) for each in given)
    return has_messages and not _is_template(call)


def _is_template(value: Any) -> bool:
    return isinstance(value, Opaque) and value.name == "apply_chat_template"


def _origin(call: Opaque) -> str:
    """The dotted name of whatever the method was called on."""
    return call.owner.path if call.owner else ""


class _Listener:
    def __init__(self, source: str, shell: Shell) -> None:
        self._outer = shell
        self.found = Calls()
        self.script = Script(source, self.hear)
        self._plain = self.script.budget.plain
        self._engine_settings: dict[str, Any] = {}
        self._changers: list[str] = []  # imported functions that were handed the messages

    def _add(self, route: Route, body: dict[str, Any]) -> None:
        sent, bodies = (self._plain(body), route), self.found.bodies
        if len(bodies) <= limits.CASES_A_PASTE and sent not in bodies:
            bodies.append(sent)
        for name in self._changers:
            self.found.unread.append(f"what {name}() does to the messages. It is not in the paste.")
        self._changers.clear()

    def _shell(self) -> Shell:
        shell = self._outer.child({}, inherits=False)
        for name, value in self.script.environ.attributes.items():
            shell.variables[str(name)] = str(self._plain(value))
        return shell

    def _engine(self, call: Opaque) -> None:
        settings = self._plain(call.keywords)
        settings["model"] = self._plain(_argument(call, "model")) or ""
        spread = settings.pop("**", None)
        launch = launch_of(
            settings, "LLM", keyword_flags(settings), self._shell().server_variables()
        )
        unread = (f"the settings in **{shown(str(spread)).strip('{}')}.",) if spread else ()
        is_offline = call.name == "LLM"
        launch = replace(launch, deployment=replace(launch.deployment, offline=is_offline))
        # EngineArgs that are only handed on to LLM(...) start nothing of their own.
        earlier = [e for e in self.found.launches if e.deployment.offline or e.launcher != "LLM"]
        self.found.launches = [*earlier[: limits.CASES_A_PASTE], replace(launch, unread=unread)]

    def _process(self, call: Opaque) -> None:
        command, shell = self._plain(_argument(call, "args")), self._shell()
        words = [str(each) for each in command] if isinstance(command, list) else [str(command)]
        if launch := find_launch(words, shell):
            self.found.launches.append(launch)

    def _http(self, call: Opaque) -> None:
        for value in (*call.arguments, *call.keywords.values()):
            if isinstance(value, Json):
                value = value.value
            elif isinstance(value, str) and value.lstrip().startswith("{"):
                value = parse_body(value, "The script's request body")
            if isinstance(value, dict) and value.keys() & _BODY_KEYS:
                self._add("http", value)
                return
        if body := call.keywords.get("json", call.keywords.get("data")):
            self.found.unread.append(f"the body {shown(self.script.budget.text(body))[:80]}.")

    def _sampling(self, call: Opaque) -> dict[str, Any]:
        settings = _argument(call, "sampling_params", at=1)
        given = settings.keywords if isinstance(settings, Opaque) else {}
        # The LLM class cuts an answer short where the server refuses its max_tokens.
        return {name: value for name, value in given.items() if name != "max_tokens"}

    def _chat(self, call: Opaque) -> None:
        given = _argument(call, "messages")
        is_batch = isinstance(given, list) and given and isinstance(given[0], list)
        options = {name: call.keywords[name] for name in _CHAT_OPTIONS if name in call.keywords}
        for messages in given if is_batch else [given]:
            self._add("LLM.chat", {"messages": messages} | self._sampling(call) | options)
        if chosen := call.keywords.get("chat_template_content_format"):
            self._engine_settings["content_format"] = self._plain(chosen)

    def _templated(self, body: dict[str, Any]) -> dict[str, Any]:
        """A prompt from apply_chat_template, as the messages from which it was made."""
        template = body.pop("prompt" if _is_template(body.get("prompt")) else "prompt_token_ids")
        messages = self._plain(_argument(template, "conversation", "messages"))
        data = self._plain(body.pop("multi_modal_data", None))
        images = data.get("image") if isinstance(data, dict) else None
        contents = [each.get("content") for each in messages if _is_message(each)]
        parts = [part for each in contents if isinstance(each, list) for part in each]
        slots = [p for p in parts if isinstance(p, dict) and "image" in str(p.get("type"))]
        listed = images if isinstance(images, list) else [images] * bool(images)
        if listed and (not slots or (isinstance(images, list) and len(listed) != len(slots))):
            self.found.unread.append(
                f"the prompt, made from messages with {len(slots)} image part(s) for "
                f"{len(listed)} image(s). vLLM needs one marker for each image."
            )
        for slot, image in zip(slots, listed, strict=False):
            slot.clear()
            slot.update(type="image", image=image)
        self.found.assumed.append("apply_chat_template's prompt is checked as its messages.")
        return body | {"messages": messages}

    def _generate(self, call: Opaque) -> None:
        given = _argument(call, "prompts", "prompt", "inputs")
        if given is None and "prompt_token_ids" in call.keywords:
            given = {"prompt_token_ids": call.keywords["prompt_token_ids"]}
        for prompt in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(prompt, Opaque) and prompt.name in ("TextPrompt", "TokensPrompt"):
                prompt = prompt.keywords
            body = dict(prompt) if isinstance(prompt, dict) else {"prompt": prompt}
            if _is_template(body.get("prompt")) or _is_template(body.get("prompt_token_ids")):
                body = self._templated(body)
            self._add("LLM.generate", body | self._sampling(call))

    def _langchain(self, call: Opaque, client: Opaque) -> None:
        def message(value: Any) -> Any:
            if isinstance(value, Opaque) and value.name in _LANGCHAIN_ROLES:
                return {
                    "role": _LANGCHAIN_ROLES[value.name],
                    "content": _argument(value, "content"),
                }
            return {"role": "user", "content": value} if isinstance(value, str) else value

        given = _argument(call, "input")
        messages = list(map(message, given if isinstance(given, list) else [given]))
        names = ("model", "max_tokens", "extra_body")
        options = {name: client.keywords[name] for name in names if name in client.keywords}
        self._add("http", options | {"messages": messages})

    def hear(self, call: Opaque) -> None:
        is_engine = bool(re.search(r"(?i)llm|engine", _origin(call)))
        if call.name == "LLM" or call.name.endswith("EngineArgs"):
            self._engine(call)
        elif _CLIENT.search(call.path):
            body = {k: v for k, v in call.keywords.items() if k not in _CLIENT_OPTIONS}
            self._add("http", body | {"stream": True} if call.name == "stream" else body)
        elif call.path.endswith("responses.create"):
            self.found.unread.append("a call to the Responses API, which mmlab does not follow.")
        elif call.name in ("invoke", "ainvoke") and call.owner and call.owner.name == "ChatOpenAI":
            self._langchain(call, call.owner)
        elif call.name == "chat" and is_engine:
            self._chat(call)
        elif call.name == "generate" and is_engine:
            self._generate(call)
        elif call.name in _HTTP:
            self._http(call)
        elif call.name in _PROCESSES and call.path.startswith(("subprocess", "os.")):
            self._process(call)
        elif _may_change_messages(call) and call.name not in self._changers:
            self._changers.append(call.name)

    def _unsent(self) -> None:
        """A fragment may build its request and leave out the call."""
        values = list(self.script.top.values())
        for value in values:
            if isinstance(value, dict) and value.keys() & _BODY_KEYS:
                self._add("written", value)
        for value in values if not self.found.bodies else ():
            if isinstance(value, (list, tuple)) and value and _is_message(value[0]):
                model = self.script.top.get("model")
                named = {"model": model} if isinstance(model, str) else {}
                self._add("written", {"messages": value} | named)

    def follow(self, statements: Any) -> Calls:
        script, found = self.script, self.found
        script.run(statements, script.top)
        # What nothing here calls is called from elsewhere: outermost first, as they come last.
        for function in reversed(script.functions[:]):
            if not function.is_called and not found.bodies:
                script.invoke(function, [], {})
        if not found.bodies:
            self._unsent()
        with contextlib.suppress(MmlabError):  # a format that is not known stays at "auto"
            found.launches = [
                replace(each, deployment=replace(each.deployment, **self._engine_settings))
                for each in found.launches
            ]
        for name in dict.fromkeys(script.uncounted):
            found.unread.append(f"how many items {clip(name)} has. The findings hold for one.")
        taken = [
            f"{name} {clip(shown(script.budget.text(value)), 40)}"
            for name, value in script.defaults.items()
            if not is_secret_name(name) and not name.endswith(("KEY", "key"))
        ]
        if taken:
            found.assumed.append(f"The script's defaults are taken: {', '.join(taken[:8])}.")
        return found


def read_script(source: str, shell: Shell) -> Calls:
    try:
        return _Listener(source, shell).follow(parse_python(source).body)
    except SyntaxError as error:
        raise MmlabError(
            f"The script does not parse as Python: {error.msg}. Paste all of it."
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise MmlabError(f"The script cannot be read: {str(error)[:80]}. Shorten it.") from None

"""Reads the requests that a Python script sends, and the engines that it starts."""

import ast
import builtins
import re
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core import limits
from mmlab.core.case import Client
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import finding
from mmlab.core.messages import counted, join, say
from mmlab.core.request import PROMPT_OPTIONS
from mmlab.core.secrets import is_secret_name
from mmlab.read.flags import Launch, keyword_flags, launch_of
from mmlab.read.paste.body import Call
from mmlab.read.paste.client import FORM_TYPE, JSON_TYPE, http_call, parse_sent_body
from mmlab.read.paste.command import find_launch
from mmlab.read.paste.interpreter import Script
from mmlab.read.paste.python_values import Json, Opaque
from mmlab.read.paste.shell import Shell
from mmlab.read.text import parse_python
from mmlab.read.unknown import shown, unknown

_SDK_CALL = re.compile(r"[cC]ompletions?\.(?:create|acreate|parse|stream)$|litellm\.a?completion$")
_SDK_CLIENTS = ("OpenAI", "AsyncOpenAI", "ChatOpenAI")
# Keywords of a client or of its calls that are not a part of the body.
_TRANSPORT = {
    *("base_url", "api_base", "openai_api_base", "api_key", "openai_api_key", "timeout"),
    *("max_retries", "http_client", "default_headers", "extra_headers", "extra_query"),
    *("organization", "project"),
}
_HTTP_KEYWORDS = {
    *("url", "method", "headers", "json", "data", "content"),
    *("timeout", "stream", "verify", "follow_redirects", "allow_redirects", "ssl"),
}
_HTTP_CALLS = ("post", "request", "Request", "urlopen", "stream")
_PROCESS_CALLS = ("run", "Popen", "call", "check_call", "check_output", "system")
_OTHER_LLM_CALLS = ("embed", "encode", "classify", "score", "reward", "beam_search")
_TEMPLATE_KEYWORDS = {"conversation", "messages", "tokenize", "add_generation_prompt"}
_BODY_KEYS = {"messages", "prompt", "prompt_token_ids"}
_CHAT_OPTIONS = (*PROMPT_OPTIONS, "chat_template", "continue_final_message")
_ONLY_READS = re.compile(r"print|display|copy|dumps?$|process_\w+_info|tqdm|apply_chat_template")
_LANGCHAIN_ROLES = {"SystemMessage": "system", "HumanMessage": "user", "AIMessage": "assistant"}


@dataclass
class ScriptContents:
    calls: list[Call] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)


def _argument(call: Opaque, *names: str, position: int = 0) -> Any:
    """Return the argument that has one of these names, or else stands at this position."""
    positional = call.arguments[position] if len(call.arguments) > position else None
    return next((call.keywords[name] for name in names if name in call.keywords), positional)


def _made_by(value: Opaque | None, *names: str) -> Opaque | None:
    """Return the call of one of these classes that made the object, or one of its owners."""
    while value and value.name not in names:
        value = value.owner
    return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _image_parts(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        return []
    contents = [message.get("content") for message in messages if _is_message(message)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part for part in parts if isinstance(part, dict) and "image" in str(part.get("type"))]


def _is_template(value: Any) -> bool:
    return isinstance(value, Opaque) and value.name == "apply_chat_template"


def _is_other_api(call: Opaque) -> bool:
    if call.name in _OTHER_LLM_CALLS:
        return call.owner is not None and call.owner.name == "LLM"
    return call.path.endswith(("responses.create", "embeddings.create", "transcriptions.create"))


def _only_reads(call: Opaque) -> bool:
    is_builtin = hasattr(builtins, call.path)
    return is_builtin or "logg" in call.path or bool(_ONLY_READS.search(call.name))


def _langchain_message(value: Any) -> Any:
    if isinstance(value, Opaque) and value.name in _LANGCHAIN_ROLES:
        return {"role": _LANGCHAIN_ROLES[value.name], "content": _argument(value, "content")}
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        role = {"human": "user", "ai": "assistant"}.get(value[0], value[0])
        return {"role": role, "content": value[1]}
    return {"role": "user", "content": value} if isinstance(value, str) else value


class _Listener:
    """Hears each call that a script makes to a library."""

    def __init__(self, source: str, shell: Shell) -> None:
        self._contents = ScriptContents()
        self._script = Script(source, self._hear)
        self._outer_shell = shell
        self._plain = self._script.budget.plain
        self._engine_settings: dict[str, Any] = {}
        self._changers: dict[str, None] = {}  # imported functions that were handed the messages

    def _add(self, call: Call, **client: Any) -> None:
        call = replace(call, body=self._plain(call.body), client=replace(call.client, **client))
        calls = self._contents.calls
        if len(calls) <= limits.CASES_A_PASTE and call not in calls:
            calls.append(call)
        self._contents.unread += [say("paste.changes-messages", name=n) for n in self._changers]
        self._changers.clear()

    def _note_keywords(self, call: Opaque, known: set[str]) -> None:
        if others := [name for name in call.keywords if name not in known]:
            keywords = join(others[:5], ", ")
            self._contents.unread.append(say("paste.keywords", keywords=keywords, name=call.name))

    def _shell(self) -> Shell:
        shell = self._outer_shell.child({}, inherits=False)
        for name, value in self._script.environ.attributes.items():
            shell.variables[str(name)] = str(self._plain(value))
        return shell

    def _engine(self, call: Opaque) -> None:
        settings = self._plain(call.keywords)
        settings["model"] = self._plain(_argument(call, "model")) or ""
        spread = settings.pop("**", None)
        variables = self._shell().server_variables()
        launch = launch_of(settings, "LLM", keyword_flags(settings), variables)
        if spread:
            name = shown(str(spread)).strip("{}")
            launch = launch.adding(unread=[say("paste.unknown-settings", name=name)])
        # EngineArgs that are only handed on to LLM(...) start nothing of their own.
        launches = self._contents.launches
        earlier = [old for old in launches if old.deployment.offline or old.launcher != "LLM"]
        launch = launch.with_settings(offline=call.name == "LLM")
        self._contents.launches = [*earlier[: limits.CASES_A_PASTE], launch]

    def _process(self, call: Opaque) -> None:
        command = self._plain(_argument(call, "args"))
        words = list(map(str, command)) if isinstance(command, list) else [str(command)]
        if launch := find_launch(words, self._shell()):
            self._contents.launches.append(launch)

    def _sdk_call(self, body: dict[str, Any], call: Opaque) -> Call:
        """Return a call through the OpenAI SDK, with what its client adds."""
        client = _made_by(call, *_SDK_CLIENTS)
        settings = self._plain((client.keywords if client else {}) | call.keywords)
        variables = self._outer_shell.variables | self._shell().variables
        given_urls = (settings.get(name) for name in ("base_url", "api_base", "openai_api_base"))
        base_url = next(filter(None, given_urls), variables.get("OPENAI_BASE_URL"))
        path = "/chat/completions" if re.search("(?i)chat|litellm", call.path) else "/completions"
        key = settings.get("api_key") or settings.get("openai_api_key") or unknown("the key")
        headers = {"authorization": f"Bearer {key}"}
        for name in ("default_headers", "extra_headers"):
            more = settings.get(name) or {}
            headers |= more if isinstance(more, dict) else {"**": more}
        url = str(base_url).rstrip("/") if base_url else unknown("base_url")
        sent = http_call(body, url + path, "POST", headers, JSON_TYPE)
        if client and not base_url and "**" not in settings:
            message, fix = say("paste.no-base-url"), say("paste.no-base-url-fix")
            warning = finding("server-unreachable", message, "warning", fix=fix)
            return replace(sent, findings=(warning,))
        return sent

    def _completion(self, call: Opaque) -> None:
        body = {name: value for name, value in call.keywords.items() if name not in _TRANSPORT}
        if call.name == "stream":
            body["stream"] = True
        if client := _made_by(call, *_SDK_CLIENTS):
            self._note_keywords(client, _TRANSPORT)
        sdk_keywords = tuple(call.keywords) if ".completions." in call.path else ()  # not LiteLLM
        self._add(self._sdk_call(body, call), sdk_keywords=sdk_keywords)

    def _langchain(self, call: Opaque, client: Opaque) -> None:
        given = _argument(call, "input")
        messages = list(map(_langchain_message, given if isinstance(given, list) else [given]))
        options = {name: value for name, value in client.keywords.items() if name not in _TRANSPORT}
        if isinstance(options.get("extra_body"), dict):
            options |= options.pop("extra_body")
        self._add(self._sdk_call(options | {"messages": messages}, call))

    def _http_body(self, call: Opaque) -> tuple[dict[str, Any], str | None, str] | None:
        """Return a call's body, the content type that the library gives it, and its JSON error."""
        default_type = FORM_TYPE if call.name in ("Request", "urlopen") else None
        for name, value in [*enumerate(call.arguments), *call.keywords.items()]:
            content_type, error = default_type, ""
            if name == "json":
                content_type = JSON_TYPE
                if isinstance(value, Json):
                    error = say("paste.encoded-twice")
            elif isinstance(value, dict):
                content_type, error = FORM_TYPE, say("paste.form-encoded")
            if isinstance(value, Json):
                value = value.value
            elif isinstance(value, str) and value.lstrip().startswith("{"):
                value, error = parse_sent_body(value)
            if isinstance(value, dict) and value.keys() & _BODY_KEYS:
                return value, content_type, error
        return None

    def _http(self, call: Opaque) -> None:
        if not (sent := self._http_body(call)):
            if given := call.keywords.get("json", call.keywords.get("data")):
                name = shown(self._script.budget.text(given))[:80]
                self._contents.unread.append(say("paste.unknown-http-body", name=name))
            return
        body, content_type, error = sent
        names_method = call.name in ("request", "stream")
        default = "GET" if call.name == "get" else "POST"
        method = _argument(call, "method") if names_method else call.keywords.get("method", default)
        url = self._plain(_argument(call, "url", position=1 if names_method else 0))
        if isinstance(url, str) and url.startswith("/"):  # the client has a base URL
            url = unknown("base_url") + url
        headers = self._plain(_argument(call, "headers", position=2) or {})
        is_plain = re.fullmatch(r"(?:requests|httpx)\.\w+|.*\bRequest", call.path)  # not a session
        self._note_keywords(call, _HTTP_KEYWORDS)
        known_headers = headers if is_plain and isinstance(headers, dict) else None
        self._add(http_call(body, url, method, known_headers, content_type), json_error=error)

    def _add_offline(
        self, route: Any, body: dict[str, Any], call: Opaque, keys: tuple[str, ...]
    ) -> None:
        """Add a call of the LLM class or of an engine, with its sampling parameters."""
        sampling = _argument(call, "sampling_params", position=1)
        keywords: dict[str, Any] = {}
        for params in sampling if isinstance(sampling, list) else [sampling]:
            if isinstance(params, Opaque) and params.name == "SamplingParams":
                keywords |= params.keywords
            elif params is not None:
                name = shown(self._script.budget.text(params))[:80]
                self._contents.unread.append(say("paste.unknown-sampling", name=name))
        # The LLM class cuts an answer short where the server refuses its max_tokens.
        options = {name: value for name, value in keywords.items() if name != "max_tokens"}
        self._add(
            Call(body | options, Client(route)),
            body_keys=keys,
            sampling_keywords=tuple(keywords),
            call_keywords=tuple(call.keywords) if _made_by(call, "LLM") else (),
        )

    def _chat(self, call: Opaque) -> None:
        given = _argument(call, "messages")
        is_batch = isinstance(given, list) and given and isinstance(given[0], list)
        options = {name: call.keywords[name] for name in _CHAT_OPTIONS if name in call.keywords}
        for messages in given if is_batch else [given]:
            self._add_offline("LLM.chat", {"messages": messages} | options, call, ("messages",))
        if chosen := call.keywords.get("chat_template_content_format"):
            self._engine_settings["content_format"] = self._plain(chosen)

    def _as_messages(self, body: dict[str, Any], key: str) -> dict[str, Any]:
        """Return a prompt from apply_chat_template as the messages from which it was made."""
        template = body.pop(key)
        if key == "prompt_token_ids" and "Processor" in template.path:
            self._contents.unread.append(say("paste.expanded-ids"))
        self._note_keywords(template, _TEMPLATE_KEYWORDS)
        messages = self._plain(_argument(template, "conversation", "messages"))
        data = self._plain(body.pop("multi_modal_data", None))
        images: Any = data.get("image") if isinstance(data, dict) else None
        slots = _image_parts(messages)
        is_counted = isinstance(images, list)  # an unknown value may stand for several
        listed = images if is_counted else list(filter(None, [images]))
        if images and (not slots or (is_counted and len(listed) != len(slots))):
            parts, given = counted(len(slots), "image part"), counted(len(listed), "image")
            note = say("paste.images-without-parts", parts=parts, images=given)
            self._contents.unread.append(note)
        for slot, image in zip(slots, listed, strict=False):
            slot.clear()
            slot.update(type="image", image=image)
        self._contents.assumed.append(say("paste.template-as-messages"))
        return body | {"messages": messages}

    def _generate(self, call: Opaque) -> None:
        given = _argument(call, "prompts", "prompt", "inputs")
        if given is None and "prompt_token_ids" in call.keywords:
            given = {"prompt_token_ids": call.keywords["prompt_token_ids"]}
        for prompt in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(prompt, Opaque) and prompt.name in ("TextPrompt", "TokensPrompt"):
                prompt = prompt.keywords
            body = dict(prompt) if isinstance(prompt, dict) else {"prompt": prompt}
            body_keys = tuple(body)
            for key in ("prompt", "prompt_token_ids"):
                if _is_template(body.get(key)):
                    body = self._as_messages(body, key)
            self._add_offline("LLM.generate", body, call, body_keys)

    def _hear(self, call: Opaque) -> None:
        is_engine = bool(call.owner and re.search(r"(?i)llm|engine", call.owner.path))
        if call.name == "LLM" or call.name.endswith("EngineArgs"):
            self._engine(call)
        elif _SDK_CALL.search(call.path):
            self._completion(call)
        elif call.name in ("invoke", "ainvoke") and call.owner and call.owner.name == "ChatOpenAI":
            self._langchain(call, call.owner)
        elif call.name == "chat" and is_engine:
            self._chat(call)
        elif call.name == "generate" and is_engine:
            self._generate(call)
        elif call.name in _HTTP_CALLS or call.path in ("requests.get", "httpx.get"):
            self._http(call)
        elif call.name in _PROCESS_CALLS and call.path.startswith(("subprocess", "os.")):
            self._process(call)
        elif _is_other_api(call):
            name = ".".join(call.path.split(".")[-2:])
            self._contents.unread.append(say("paste.other-api", name=name))
        elif not _only_reads(call):
            self._note_changes(call)

    def _note_changes(self, call: Opaque) -> None:
        """Note the lists that an imported function may fill, or whose messages it may change."""
        for argument in (*call.arguments, *call.keywords.values()):
            if argument == []:
                argument.append(Opaque(call.source))
            elif isinstance(argument, list) and _is_message(argument[0]):
                self._changers[call.name] = None

    def _add_unsent(self) -> None:
        """Add the request of a fragment that builds one and leaves out the call."""
        values = list(self._script.top.values())
        for value in values:
            if isinstance(value, dict) and value.keys() & _BODY_KEYS:
                self._add(Call(value))
        if self._contents.calls:
            return
        for value in values:
            if isinstance(value, (list, tuple)) and value and _is_message(value[0]):
                model = self._script.top.get("model")
                named = {"model": model} if isinstance(model, str) else {}
                self._add(Call({"messages": value} | named))

    def follow(self, statements: list[ast.stmt]) -> ScriptContents:
        script, contents = self._script, self._contents
        script.run(statements, script.top)
        # What nothing here calls is called from elsewhere: outermost first, as they come last.
        for function in reversed(script.functions[:]):
            if not function.is_called and not contents.calls:
                script.invoke(function, [], {})
        if not contents.calls:
            self._add_unsent()
        try:
            settings = self._engine_settings
            contents.launches = [launch.with_settings(**settings) for launch in contents.launches]
        except MmlabError as error:
            contents.unread.append(say("paste.unread-chat-format", reason=error.args[0]))
        for name in dict.fromkeys(script.uncounted):
            contents.unread.append(say("paste.unknown-length", name=clip(name)))
        defaults = [
            join([name, clip(shown(script.budget.text(value)), 40)])
            for name, value in script.defaults.items()
            if not is_secret_name(name) and not name.endswith(("KEY", "key"))
        ]
        if defaults:
            contents.assumed.append(say("paste.script-defaults", values=join(defaults[:8], ", ")))
        return contents


def read_script(source: str, shell: Shell) -> ScriptContents:
    try:
        return _Listener(source, shell).follow(parse_python(source).body)
    except SyntaxError as error:
        raise MmlabError(say("paste.not-python", reason=error.msg)) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise MmlabError(say("paste.script-unreadable", reason=str(error)[:80])) from None

"""Whether an HTTP request gets through to the model: URL, method, headers, key and model name."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mmlab.core.case import Case
from mmlab.core.errors import clip
from mmlab.core.finding import Change, Finding, finding, not_checked
from mmlab.core.messages import Text, join, say
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.models.registry import full_name
from mmlab.simulate.request.api import invalid_request, request_api, request_table

_CHAT_PATH, _COMPLETION_PATH = "/v1/chat/completions", "/v1/completions"
_DEFAULT_PORT = 8000
_URL = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?P<host>\[[^]]*\]|[^/:?#]*)(?::(?P<port>[^/?#]*))?"
    r"(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?"
)
_PLACEHOLDER = re.compile(r"[$<{]")  # a variable, whose value the paste does not hold
_LOOPBACK = re.compile(r"(?i)localhost|127(\.\d+){3}|\[?::1\]?")
_ANY_INTERFACE = ("0.0.0.0", "[::]")
# With one of these, the server answers to names that its command does not show.
_OTHER_NAMES = ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_SKIP_MODEL_NAME_VALIDATION")


class _Url(NamedTuple):
    scheme: str
    host: str
    port: int | None  # None if a variable hides it
    path: str
    query: str
    has_base: bool  # False if a variable stands for the start, which may include some of the path

    @property
    def is_local(self) -> bool:
        return bool(_LOOPBACK.fullmatch(self.host)) or self.host in _ANY_INTERFACE


def _port_number(text: object) -> int | None:
    return int(str(text)) if re.fullmatch(r"[0-9]{1,9}", str(text)) else None


def _parse_url(text: str) -> _Url:
    """Split a URL as curl does. urllib cannot, since the URL may hold variables."""
    match = _URL.match(text.strip())
    assert match  # every piece is optional
    scheme, host, port = (match["scheme"] or "http").lower(), match["host"], match["port"]
    is_variable = not port and (not host or bool(_PLACEHOLDER.search(host)))
    if not port and not is_variable:
        port = "443" if scheme == "https" else "80"
    has_base = bool(match["scheme"]) or not is_variable
    return _Url(scheme, host, _port_number(port), match["path"], match["query"] or "", has_base)


def _shows_command(case: Case) -> bool:
    """Return whether the input has the server's command, so that a flag it lacks is not set."""
    reading, flags = case.reading, case.deployment.other_flags
    if reading.launcher == "LLM" or "config" in flags:
        return False
    return reading.launcher != "other" or bool(reading.flags) or "port" in flags


def _server_port(case: Case) -> int | None:
    if "port" in case.reading.unknown_flags or "uds" in case.deployment.other_flags:
        return None
    return _port_number(case.deployment.other_flags.get("port", _DEFAULT_PORT))


def _reachable_ports(case: Case, url: _Url) -> list[int]:
    """Return the ports on the URL's host that lead to the server."""
    port, published = _server_port(case), case.published_ports
    if port is None:
        return []
    if not published:
        return [port]
    on_host = [outer for outer, inner in published.items() if inner == port]
    may_be_a_container = not url.is_local and "." not in url.host
    return [*on_host, port] if may_be_a_container else on_host


def _is_direct(case: Case, url: _Url) -> bool:
    """Return whether the URL is the server's own, so that no proxy can rewrite the request."""
    return case.reading.launcher != "LLM" and url.port in _reachable_ports(case, url)


def _unreachable(message: Text, fix: Text) -> Finding:
    return finding("server-unreachable", message, fix=fix, outcome="rejected")


def _check_port(case: Case, url: _Url) -> Iterator[Finding]:
    port, reachable = _server_port(case), _reachable_ports(case, url)
    if port is None:  # the command's checks name the flag
        return
    if url.port is None:
        yield not_checked(say("client.port-unknown", port=port), fix=say("client.show-url"))
    elif url.port in reachable:
        if case.published_ports == {} and url.is_local:
            message, fix = say("client.not-published", port=port), say("client.publish", port=port)
            yield finding("server-unreachable", message, "warning", fix=fix)
    elif not url.is_local:
        what = say("client.behind-proxy", called=url.port, port=port)
        yield not_checked(what, fix=say("client.call-directly"))
    elif reachable:
        message = say("client.wrong-port", called=url.port, port=reachable[0])
        yield _unreachable(message, say("client.use-port", port=reachable[0]))
    else:
        message = say("client.other-port-published", port=port)
        yield _unreachable(message, say("client.publish-as", called=url.port, port=port))


def _check_connection(case: Case, url: _Url) -> Iterator[Finding]:
    """Yield what keeps a client at the server's own port from connecting."""
    flags = case.deployment.other_flags
    scheme = "https" if flags.keys() & {"ssl_certfile", "ssl_keyfile"} else "http"
    if url.scheme != scheme:
        message = say("client.wrong-scheme", called=url.scheme, scheme=scheme)
        yield _unreachable(message, say("client.use-scheme", scheme=scheme))
    bound_to = str(flags.get("host", ""))
    is_remote = not url.is_local and not _PLACEHOLDER.search(url.host)
    if _LOOPBACK.fullmatch(bound_to) and (case.published_ports or is_remote):
        yield _unreachable(say("client.loopback-only", host=bound_to), say("client.listen-on-all"))


def _check_path(case: Case, request: Request, url: _Url, release: Release) -> Iterator[Finding]:
    expected = _CHAT_PATH if request.messages else _COMPLETION_PATH
    root = str(case.deployment.other_flags.get("root_path", "")).rstrip("/")
    path = url.path if url.path == expected else url.path.removeprefix(root)
    ends_as_chat = path.endswith("/chat/completions")
    fix = say("client.use-path", path=expected)
    if request.messages and path.endswith("/completions") and not ends_as_chat:
        yield invalid_request(say("client.messages-to-completions"), fix)
    elif not request.messages and ends_as_chat:
        yield invalid_request(say("client.prompt-to-chat"), fix)
    elif path in (expected, "/invocations") or (not url.has_base and expected.endswith(path)):
        return
    elif path == f"{expected}/":
        yield finding("request-invalid", say("client.trailing-slash"), "warning", fix=fix)
    elif path in request_api(release).routes:
        yield not_checked(say("client.other-endpoint", path=path, expected=expected), fix=fix)
    elif "/v1/v1/" in path or _has_no_such_path(case, url, expected):
        yield invalid_request(say("client.no-such-path", path=clip(url.path)), fix)
    else:
        yield not_checked(say("client.proxy-path", path=clip(url.path)), fix=fix)


def _has_no_such_path(case: Case, url: _Url, expected: str) -> bool:
    """Return whether a path that vLLM does not serve is certain to reach it unchanged."""
    may_have_root = (
        not _shows_command(case) and url.path.endswith(expected) and "//" not in url.path
    )
    return _is_direct(case, url) and not may_have_root and not _PLACEHOLDER.search(url.path)


def _check_url(case: Case, request: Request, url: _Url, release: Release) -> Iterator[Finding]:
    if _shows_command(case):
        yield from _check_port(case, url)
        if _is_direct(case, url):
            yield from _check_connection(case, url)
    yield from _check_path(case, request, url, release)
    if url.query:
        names = [parameter.partition("=")[0] for parameter in url.query.split("&")]
        what = say("client.query", names=join(names, ", "))
        yield not_checked(what, fix=say("client.move-to-body"))


def _check_headers(headers: dict[str, str]) -> Iterator[Finding]:
    content_type, fix = headers.get("content-type"), say("client.send-content-type")
    if content_type is None:
        yield invalid_request(say("client.no-content-type"), fix)
    elif _PLACEHOLDER.search(content_type):
        yield not_checked(say("client.headers", names="content-type"), fix=fix)
    elif content_type.lower().partition(";")[0].strip() != "application/json":
        yield invalid_request(say("client.wrong-content-type", content_type=content_type), fix)
    table = request_table()["headers"]
    known, prefixes = {*table["checked"], *table["harmless"]}, tuple(table["harmless_prefixes"])
    if unknown := [name for name in headers if name not in known and not name.startswith(prefixes)]:
        what = say("client.headers", names=join(unknown, ", "))
        yield not_checked(what, fix=say("client.headers-for-proxy"))


def _variables(case: Case) -> set[str]:
    return {*case.reading.environment, *case.deployment.environment}


def _check_key(case: Case) -> Iterator[Finding]:
    if "api_key" not in case.deployment.typed_flags and "VLLM_API_KEY" not in _variables(case):
        return
    if case.client.sends_key is False:
        yield finding("api-key-refused", say("client.no-key"), outcome="rejected")
    elif case.client.key_matches is False:
        yield finding("api-key-refused", say("client.wrong-key"), outcome="rejected")
    elif case.client.key_matches is None:
        yield not_checked(say("client.key-unknown"), fix=say("client.compare-keys"))


def _is_same_model(asked: str, served: str, case: Case) -> bool:
    """Compare names as vLLM does, exactly, except that mmlab's short names stand for hub ids."""
    is_alias = "served_model_name" in case.deployment.other_flags
    has_short_name = "/" not in served or ("/" not in asked and case.client.route == "written")
    if has_short_name and not is_alias:
        return full_name(asked) == full_name(served)
    return asked == served


def check_model_name(case: Case, request: Request) -> Iterator[Finding]:
    """Yield a finding if the request names a model that the server does not serve."""
    asked, served = request.model, case.reading.served_names
    if not asked or not served or case.deployment.offline:  # a request may name no model
        return
    if any(_is_same_model(asked, name, case) for name in served):
        return
    is_expanded_by_shell = any("$" in name or name.startswith("~") for name in served)
    if is_expanded_by_shell or _variables(case).intersection(_OTHER_NAMES):
        yield not_checked(say("client.name-unknown", asked=asked), fix=say("client.list-models"))
        return
    message = say("client.other-model", asked=asked, served=join(served, ", "))
    text = say("client.use-served-name", asked=asked, served=served[0])
    change = Change(text, request=replace(request, model=served[0]))
    fix = say("request.step", step=text)
    yield finding("model-not-served", message, fix=fix, outcome="rejected", changes=(change,))


def check_http(case: Case, request: Request, release: Release) -> Iterator[Finding]:
    """Yield the faults in how a client sends a request to the server."""
    client = case.client
    if client.url:
        yield from _check_url(case, request, _parse_url(client.url), release)
    if client.method and client.method.upper() != "POST":
        message = say("client.wrong-method", method=client.method)
        yield invalid_request(message, say("client.use-post"))
    yield from _check_key(case)
    if client.headers is not None:
        yield from _check_headers(client.headers)
    if client.json_error:
        message = say("client.not-json", reason=client.json_error)
        yield invalid_request(message, say("client.mend-json"))

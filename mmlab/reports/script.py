"""Writes a report's main script, which runs the fault and its control on vLLM's public API."""

from operator import attrgetter
from typing import Any

from mmlab.core.finding import Finding
from mmlab.core.request import Request
from mmlab.reports.public_names import POLICY
from mmlab.reports.reproduction import WRONG_OUTPUT, Attempt, Reproduction
from mmlab.reports.script_parts import CHAT_OPTIONS, Media, llm_keywords, model_note
from mmlab.reports.stored import Contents
from mmlab.reports.sweep_script import sweep_in, sweep_script
from mmlab.show.python_source import Source, literal

_BATCH_CODES = ("encoder-hang", "encoder-rejected", "item-over-batch")
# The LLM class runs into these just as a server does. Any other finding needs a server.
_ENGINE_CODES = (
    *WRONG_OUTPUT,
    *_BATCH_CODES,
    *("newline-merge", "marker-missing", "too-many-images", "image-size-rejected"),
    *("dtype-refused", "batch-too-small", "max-model-len-too-large", "placeholder-mismatch"),
)
_SERVER_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "media_io_kwargs")


def _chat_keywords(attempt: Attempt) -> dict[str, Any]:
    options, form = attempt.request.options, attempt.deployment.content_format
    if not attempt.request.messages:
        return {}
    keywords = {name: options[name] for name in CHAT_OPTIONS if options.get(name) is not None}
    return keywords if form == "auto" else keywords | {"chat_template_content_format": form}


def _attempts(failing: Attempt, control: Attempt | None) -> dict[str, Attempt]:
    """Return the script's cases. A control on another release needs another environment."""
    versions = attrgetter("deployment.vllm", "deployment.transformers")
    if control and versions(control) == versions(failing):
        return {"request": failing, "control": control}
    return {"request": failing}


def _mixes_chat_and_prompt(attempts: dict[str, Attempt]) -> bool:
    return len({bool(attempt.request.messages) for attempt in attempts.values()}) > 1


def _needs_server(finding: Finding | None, attempts: dict[str, Attempt]) -> bool:
    cases = attempts.values()
    if any(case.deployment.offline or case.request.attached for case in cases):
        return False
    if any(name in case.request.options for case in cases for name in _SERVER_OPTIONS):
        return True
    if finding and finding.code not in _ENGINE_CODES:
        return True
    return _mixes_chat_and_prompt(attempts)


def _notes(reproduction: Reproduction, attempts: dict[str, Attempt]) -> list[str]:
    """Return the comments at the top of a script."""
    deployment, finding = attempts["request"].deployment, reproduction.finding
    versions = {"vLLM": deployment.vllm, "transformers": deployment.transformers}
    stated = " and ".join(f"{name} {value}" for name, value in versions.items() if value)
    subject = f"Reproduces {finding.code}" if finding else "mmlab found no fault in this request"
    notes = [f"{subject} on {stated}." if stated else f"{subject}."]
    if finding and not reproduction.is_shown:
        notes.append("mmlab knows no request that triggers it, so this one may pass.")
    if finding and reproduction.control:
        again = "" if "control" in attempts else " Then run this again."
        notes.append(f"Control: {finding.fix}{again}")
    return notes + model_note(deployment.model)


def _constants(cases: dict[str, list[Any]], name: str) -> dict[str, str]:
    """Return the script's constants, with a request that both cases share written once."""
    shared = cases["request"][1]
    named = {
        key: [Source(name) if item == shared else item for item in case]
        for key, case in cases.items()
    }
    return {name: literal(shared), "CASES": literal(named)}


def _server_script(reproduction: Reproduction, attempts: dict[str, Attempt]) -> str:
    media, cases = Media(), {}
    for name, attempt in attempts.items():
        deployment, request = attempt.deployment, attempt.request
        if request.options.get("stream"):  # the script reads one whole answer
            request = request.without_options("stream", "stream_options")
        body = {"model": deployment.model} | media.body(request)
        if "prompt_token_ids" in body:
            body["prompt"] = body.pop("prompt_token_ids")
        prefix = "env " if deployment.variables() else ""  # no shell runs the command
        cases[name] = [prefix + deployment.command(), body]
    notes, modules = _notes(reproduction, attempts), ["shlex", "socket", "subprocess", "time"]
    return media.render("server.py.jinja", notes, modules, constants=_constants(cases, "BODY"))


def _sampling_arguments(request: Request) -> str:
    return ", ".join(
        f"{name}={literal(value)}"
        for name, value in request.options.items()
        if name in POLICY["sampling_options"] and value is not None
    )


def _llm_script(reproduction: Reproduction, attempts: dict[str, Attempt]) -> str:
    request, deployment = attempts["request"].request, attempts["request"].deployment
    code = reproduction.finding.code if reproduction.finding else None
    has_chat_options = any(map(_chat_keywords, attempts.values()))
    media, cases = Media(), {}
    for name, attempt in attempts.items():
        cases[name] = [llm_keywords(attempt, code in _BATCH_CODES), media.for_llm(attempt.request)]
        if has_chat_options:
            cases[name].append(_chat_keywords(attempt))
    reference, sampling = None, _sampling_arguments(request)
    if code is None or code in WRONG_OUTPUT:  # only transformers' answer can show these
        reference = media.reference(request, reproduction.takes_images)
        sampling = "temperature=0, max_tokens=64"
    if reference and reference["messages"] == literal(cases["request"][1], 8):
        reference["messages"] = "MESSAGES"
    call = "llm.chat" if request.messages else "llm.generate"
    if _mixes_chat_and_prompt(attempts):
        call = "(llm.chat if isinstance(request, list) else llm.generate)"
    variables = deployment.variables()
    return media.render(
        "llm.py.jinja",
        _notes(reproduction, attempts),
        ["signal", "subprocess", "sys", *(["os"] if variables else [])],
        reference=reference,
        model=literal(deployment.model),
        constants=_constants(cases, "MESSAGES" if request.messages else "PROMPT"),
        call=call,
        sampling=sampling,
        has_chat_options=has_chat_options,
        variables=literal(variables) if variables else "",
    )


def script_of(contents: Contents) -> str | None:
    """Return the script for the report's finding, or else its sweep, or else its request."""
    sweep, reproduction = sweep_in(contents.results), contents.reproduction
    if reproduction and reproduction.failing and (reproduction.finding or not sweep):
        attempts = _attempts(reproduction.failing, reproduction.control)
        if _needs_server(reproduction.finding, attempts):
            return _server_script(reproduction, attempts)
        return _llm_script(reproduction, attempts)
    return sweep_script(sweep) if sweep else None

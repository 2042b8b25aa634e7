"""The one reader. What the user states wins over a command, a command over a log, and a log over
what an issue says in words."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmlab.core import limits
from mmlab.core.case import Case, Log, Understood
from mmlab.core.deployment import FOR_PRINTING, MEMORY_FLAGS, Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.flags import all_specs, long_flag
from mmlab.core.log import format_traceback
from mmlab.core.media import Image
from mmlab.core.request import Request, user_turn
from mmlab.core.secrets import Secrets, is_secret_name, without_home
from mmlab.read.bodies import Body
from mmlab.read.clips import read_media
from mmlab.read.contents import Contents, Paste
from mmlab.read.flags import Launch, flag_name, launch_of, typed_words
from mmlab.read.local_files import LocalFiles
from mmlab.read.log import read_logs
from mmlab.read.log_facts import non_default_flags
from mmlab.read.pasted import is_paste, nothing_in, pasted_value, read_paste, whole
from mmlab.read.prose import complains, filled_from, image_size_in, named_in, says, symptom_in
from mmlab.read.request import read_request
from mmlab.read.serve import hidden_in, map_text, read_serve
from mmlab.read.shell import Shell
from mmlab.read.unknown import shown, unknowns_in

_NO_MODEL = Deployment("")
_NO_LAUNCH = Launch(_NO_MODEL)


@dataclass(frozen=True)
class _Sent:
    """One of a paste's requests."""

    request: Request | None = None
    model: str = ""
    is_offline: bool = False
    unread: tuple[str, ...] = ()
    sent_part_types: tuple[str, ...] = ()


def _is_report(contents: Contents) -> bool:
    """Words alone will do if they name a model or a symptom, or tell of a failure on vLLM."""
    prose = "\n".join(contents.prose)[: limits.PROSE_CHARS]
    if "model" in named_in(prose) or symptom_in(prose):
        return True
    return says(prose, r"vllm|\[Bug\]") and complains(prose)


def _contents(source: Any, allow_prompt: bool, secrets: Secrets) -> Contents:
    own = Shell(secrets, LocalFiles(is_trusted=not is_paste(source)))
    if source is None:
        return Contents(shell=own)
    if allow_prompt or not is_paste(source):
        return Contents(bodies=[(pasted_value(source), "written")], shell=own)
    contents = read_paste(source, secrets)
    if contents.is_empty and (contents.failures or not _is_report(contents)):
        raise nothing_in(source, contents)
    return contents


def _with_serve(pasted: Contents, serve: Any) -> Contents:
    serve = getattr(serve, "deployment", serve)  # an engine knows its own
    given = read_serve(serve, pasted.shell.secrets)
    lists = ("parts", "logs", "prose", "unread", "assumed", "failures", "unopened")
    joined = {name: getattr(pasted, name) + getattr(given, name) for name in lists}
    if given.launches and pasted.launches:
        joined["assumed"].append("The command that was given apart replaces the one in the paste.")
    requests = pasted if pasted.bodies else given
    return replace(requests, launches=given.launches or pasted.launches, **joined)


def _beside_request(bodies: list[Any]) -> dict[str, str]:
    """A sample case names its serve command, versions and GPU beside its request."""
    value = bodies[0][0] if bodies else None
    if not isinstance(value, Mapping) or not isinstance(value.get("request"), Mapping):
        return {}
    keys = ("serve", "vllm", "transformers", "gpu")
    return {key: str(value[key]) for key in keys if value.get(key)}


def _sent(body: Body, images: Any, forgiving: bool) -> _Sent:
    value, unread = body.value if forgiving else whole(body), body.unread
    if body.unknown_texts:
        names = ", ".join(map(clip, list(dict.fromkeys(body.unknown_texts))[:5]))
        unread = [
            *unread,
            f"the text of {names}, which the paste does not hold. The findings hold for any short "
            "text without an image marker or a newline at either end.",
        ]
    request = None if value is None else read_request(value, images)
    return _Sent(request, body.model, body.is_offline, tuple(unread), tuple(body.sent_part_types))


def _requests(contents: Contents, is_pasted: bool, images: Any, forgiving: bool) -> list[_Sent]:
    if not is_pasted and contents.bodies:
        return [_Sent(read_request(contents.bodies[0][0], images))]
    sent = []
    for number, (value, route) in enumerate(contents.bodies[: limits.CASES_A_PASTE + 1]):
        try:
            body = Body(value, route, forgives_images=forgiving)
            sent.append(_sent(body, images if number == 0 else None, forgiving))
        except MmlabError as error:
            if not forgiving or images is not None or len(contents.parts + contents.logs) < 2:
                raise
            contents.unread.append(f"a request. {shown(str(error))}")
    if images is None:
        contents.unread += contents.unopened
    if images is not None and not any(each.request for each in sent):
        contents.assumed.append("The media are taken to follow a short text in one user message.")
        request = user_turn("What is this?", *read_media(images))
        return [replace(sent[0] if sent else _Sent(), request=request)]
    return sent


def _with_size(sent: _Sent, size: Image, contents: Contents) -> _Sent:
    """The size that an issue gives in words, for a request that does not hold its image."""
    request = sent.request or user_turn("What is this?", Image())
    if all(each.known for each in request.images):
        return sent
    contents.assumed.append(f"The image is taken to be {size}, which the text names.")
    sized = request.map_images(lambda each: each if each.known else replace(size, url=each.url))
    return replace(sent, request=sized)


def _fetched(sent: _Sent) -> _Sent:
    from mmlab.read.fetch import fetch_medium

    return replace(sent, request=sent.request and sent.request.map_media(fetch_medium))


def _logged(log: Log, contents: Contents) -> tuple[Deployment, Launch]:
    """The settings that the log prints, and the command in it."""
    command = _NO_LAUNCH
    if log.command and not contents.launches:
        try:
            launches = read_serve(Paste(log.command), contents.shell.secrets).launches
            command = (launches or [_NO_LAUNCH])[0]
        except MmlabError as error:
            contents.unread.append(f"the command in the log. {error}")
    versions = Deployment("", log.vllm, log.transformers, log.gpu, use_v1=log.use_v1)
    logged = launch_of(log.flags or {}).deployment
    others = {
        name: typed_words(name, value)
        for name, value in non_default_flags(log.lines).items()
        if name in all_specs() and name not in ("model", "model_tag") and not is_secret_name(name)
    }
    if not contents.launches:
        logged = replace(logged, typed_flags=others | logged.typed_flags)
    return versions.over(logged), command


def _served_names(launch: Launch) -> tuple[str, ...]:
    flags = launch.deployment.other_flags
    typed = [each for each in launch.flags if flag_name(each.spelling)[0] == "served_model_name"]
    if any(unknowns_in(each.values) for each in typed) or "lora_modules" in flags:
        return ()
    if not launch.flags and launch.launcher == "other":  # a Deployment, which no command spelled
        return ()
    names = flags.get("served_model_name") or launch.deployment.model
    return tuple(map(str, names if isinstance(names, list) else filter(None, [names])))


def _pairs(requests: list[_Sent], launches: list[Launch]) -> list[tuple[_Sent, Launch]]:
    """Each request with each launch that it could have gone to."""
    launches = launches[: limits.CASES_A_PASTE + 1]
    launches = [each for at, each in enumerate(launches) if each not in launches[:at]]
    pairs = []
    for sent in requests:
        fitting = [each for each in launches if each.deployment.offline == sent.is_offline]
        named = [each for each in fitting if sent.model in _served_names(each)]
        pairs += [(sent, each) for each in named or fitting or launches or [_NO_LAUNCH]]
    unused = [each for each in launches if not any(each is used for _, used in pairs)]
    return pairs + [(_Sent(), each) for each in unused] or [(_Sent(), _NO_LAUNCH)]


def _reading(contents: Contents, log: Log, sent: _Sent, launch: Launch) -> Understood:
    parts = list(contents.parts)
    parts += ["collect_env"] if log.environment else []
    parts += ["a log"] if log.failures or (log.lines and not log.environment) else []
    unread = [*contents.unread, *launch.unread, *sent.unread]
    unread += [f"the flag {long_flag(name)}. {why}" for name, why in launch.problems.items()]
    flags = [replace(each, values=tuple(map(shown, each.values))) for each in launch.flags]
    raised = [each.chain for each in log.failures if each.kind == "exception" and each.is_fault]
    return Understood(
        parts=tuple(dict.fromkeys(parts)),
        launcher=launch.launcher,
        flags=tuple(flags),
        environment=launch.environment,
        served_names=_served_names(launch),
        collect_env=without_home(log.environment),
        traceback=without_home(format_traceback(raised[0])) if raised else "",
        assumed=tuple(dict.fromkeys([*contents.assumed, *launch.assumed])),
        unread=tuple(dict.fromkeys(unread))[: limits.NOTES_A_PASTE],
        unknown_flags=launch.unknown,
    )


def _without_secrets(case: Case, secrets: Secrets) -> Case:
    """The log is clean already: its lines were cleaned before their failures were read."""

    def in_request(text: str) -> str:
        return text if text == case.deployment.model else secrets.hide_in_prompt(text)

    reading = replace(case.reading, served_names=())
    served_names = map_text(case.reading.served_names, in_request)
    return replace(
        case,
        request=map_text(case.request, in_request),
        deployment=hidden_in(case.deployment, secrets),
        reading=replace(map_text(reading, secrets.hide), served_names=served_names),
        prose=secrets.hide(case.prose),
    )


def read_case(request: Any = None, **arguments: Any) -> Case:
    """Return the case that the arguments describe, without any value that was given as a secret."""
    secrets = Secrets()
    with secrets.hidden_from_errors():
        cases = _read_cases(request, secrets, **arguments)
    first, *others = (_without_secrets(case, secrets) for case in cases)
    return replace(first, others=tuple(others))


def _read_cases(
    request: Any,
    secrets: Secrets,
    /,
    *,
    model: str | os.PathLike[str] | None = None,
    serve: Any = None,
    log: Any = None,
    images: Any = None,
    fetch: bool = False,
    trust_remote_code: bool = False,
    allow_prompt: bool = False,
    forgiving: bool = False,
    **stated: Any,
) -> list[Case]:
    """`request` is a value, or pastes that hold anything. `stated` are a Deployment's settings.

    With `forgiving`, a part that cannot be read is named in `.reading`, and the rest goes on.
    """
    settings = (*vars(_NO_MODEL), *MEMORY_FLAGS)
    if unknown := stated.keys() - set(settings):
        internal = ("model", "other_flags", *FOR_PRINTING)
        known = ", ".join(name for name in settings if name not in internal)
        raise MmlabError(f"Unknown setting {min(unknown)}. Choose from: {known}.")
    given = {name: value for name, value in stated.items() if value is not None and value != ""}
    own = Deployment(os.fspath(model or "")).changed(**given)
    contents = _contents(request, allow_prompt, secrets)
    is_pasted = bool(contents.parts) or not contents.bodies
    beside = _beside_request(contents.bodies)
    if not serve and "serve" in beside:
        serve = Paste(beside["serve"], contents.shell.local)
    if serve:
        contents = _with_serve(contents, serve)
    if contents.failures and not forgiving:
        raise contents.failures[0]
    prose = "\n".join(contents.prose)[: limits.PROSE_CHARS]
    requests = _requests(contents, is_pasted, images, forgiving)
    if forgiving and images is None and (size := image_size_in(prose)):
        requests = [_with_size(each, Image(*size), contents) for each in requests or [_Sent()]]
    if fetch:
        requests = list(map(_fetched, requests))
    logs = list(log) if isinstance(log, (list, tuple)) else [log]
    logs += [f"{text}\n" for text in contents.logs]  # never a file's name
    facts = read_logs(logs, secrets)
    printed, logged_command = _logged(facts, contents)
    pairs = _pairs(requests, contents.launches or [logged_command])
    if len(pairs) > limits.CASES_A_PASTE:
        contents.unread.append(f"the requests and commands after the first {limits.CASES_A_PASTE}.")
    knows_flags = bool(contents.launches or facts.command or facts.flags)
    named = Deployment("", beside.get("vllm"), beside.get("transformers"), beside.get("gpu"))

    def case_of(sent: _Sent, launch: Launch) -> Case:
        started = launch.deployment if forgiving else launch.strict()
        is_raw = bool(sent.request and sent.request.attached)  # only the LLM class takes that
        asked = Deployment(
            sent.model or (sent.request and sent.request.model) or "",
            offline=(sent.is_offline or is_raw) and not knows_flags,
        )
        firm = started.over(printed) if contents.launches else printed.over(started)
        deployment, notes = filled_from(prose, own.over(firm).over(named).over(asked))
        reading = _reading(contents, facts, sent, launch)
        reading = replace(reading, assumed=(*reading.assumed, *notes))
        return Case(
            sent.request,
            deployment,
            facts,
            knows_flags,
            trust_remote_code=trust_remote_code,
            reading=reading,
            prose=prose,
            sent_part_types=sent.sent_part_types,
        )

    return [case_of(*pair) for pair in pairs[: limits.CASES_A_PASTE]]

"""A change that may cure a fault, and the changes to a request's messages and prompt."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core.request import Request
from mmlab.diagnosis import edits
from mmlab.diagnosis.dropped import with_joined_texts, with_texts
from mmlab.simulate.media_checks import local_paths
from mmlab.simulate.prompt import choose_tools, developer_as_system
from mmlab.simulate.request_checks import mended_fields
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation


@dataclass(frozen=True)
class Change:
    """Another request, other flags or both, and the same in words."""

    text: str
    request: Request | None = None
    flags: dict[str, Any] = field(default_factory=dict)

    def applied(self, seen: Simulation) -> Simulation:
        return vary(seen, self.request, **self.flags)


def serve_with(seen: Simulation, **flags: Any) -> Change:
    return Change(f"Serve with {seen.server.deployment.spell(flags)}.", flags=flags)


def sentence(steps: list[str]) -> str:
    text = ", and ".join(steps)
    return f"{text[0].upper()}{text[1:]}."


def turn_changes(seen: Simulation) -> Iterator[Change]:
    """Each step on top of those before it."""
    request, steps = seen.request, []
    for text, mend in (
        ("write the roles in lower case", edits.lower_roles),
        ('send the role "system" in place of "developer"', developer_as_system),
        ("merge neighbouring messages of the same role", edits.merge_turns),
        ("put the system text into a user message", edits.system_as_user),
    ):
        if (turns := mend(request.messages)) != request.messages:
            steps.append(text)
            request = replace(request, messages=turns)
            yield Change(sentence(steps), request)


def delivery_changes(seen: Simulation) -> Iterator[Change]:
    flag, as_parts = (
        "serve with --chat-template-content-format openai",
        {"content_format": "openai"},
    )
    yield Change(sentence([flag]), flags=as_parts)
    for text, mend in (
        ("send a text, which may be empty, in each message with an image", with_texts),
        ("join each message's texts into one part", with_joined_texts),
    ):
        if (request := mend(seen.request)) != seen.request:
            yield Change(sentence([text]), request)
            yield Change(sentence([flag, text]), request, as_parts)


def boundary_changes(seen: Simulation) -> Iterator[Change]:
    request, family, steps = seen.request, seen.server.family, []
    if seen.trace and seen.trace.cause in ("marker-missing", "marker-extra"):
        request = edits.mend_markers(request, family)
        if request.messages:
            steps.append("leave the markers to vLLM and type none in the text")
        else:
            steps.append(f"write {family.placeholder()} once for each image")
        yield Change(sentence(steps), request)
    flag = "serve with --chat-template-content-format openai"
    gaps = "leave no blank space after an image, and at most one newline before it"
    as_parts, closed = {"content_format": "openai"}, edits.close_gaps(request, family)
    yield Change(sentence([*steps, flag]), request, as_parts)
    yield Change(sentence([*steps, gaps]), closed)
    yield Change(sentence([*steps, flag, gaps]), closed, as_parts)
    yield from delivery_changes(seen)


def bos_changes(seen: Simulation) -> Iterator[Change]:
    request, bos = seen.request, seen.server.family.bos or ""
    if (ids := request.prompt_token_ids) is not None:
        (token,) = choose_tools(seen.server).tokenizer.encode(bos)
        rest = next((at for at, each in enumerate(ids) if each != token), len(ids))
        yield Change(
            f"Begin the ids with one {token}.",
            replace(request, prompt_token_ids=(token, *ids[rest:])),
        )
        return
    if (bare := request.prompt) is not None:
        while bare.startswith(bos):
            bare = bare.removeprefix(bos)
        yield Change(
            f"Remove {bos} from the prompt; the tokenizer adds it.", replace(request, prompt=bare)
        )
        yield Change(f"Begin the prompt with one {bos}.", replace(request, prompt=bos + bare))
    for word, special in (("false", False), ("true", True)):
        options = request.options | {"add_special_tokens": special}
        yield Change(f'Send "add_special_tokens": {word}.', replace(request, options=options))


def template_changes(seen: Simulation) -> Iterator[Change]:
    if seen.request.messages:
        flags = seen.server.deployment.other_flags | {"chat_template": "template.jinja"}
        yield Change("Pass the template with --chat-template.", flags={"other_flags": flags})
    else:
        yield Change("Send it as a chat message.", edits.as_chat(seen.request, seen.server.family))


def local_file_changes(seen: Simulation) -> Iterator[Change]:
    folders = [posixpath.dirname(path) for path in local_paths(seen.request)]
    if folders and all(each.startswith("/") and each != "/" for each in folders):
        flag = {"allowed_local_media_path": posixpath.commonpath(folders)}
        deployment = seen.server.deployment
        text = f"Serve with {deployment.spell(flag)}, or send the file as a base64 data URL."
        yield Change(text, flags={"other_flags": deployment.other_flags | flag})


def truncation_changes(seen: Simulation) -> Iterator[Change]:
    yield Change(
        "Send no truncate_prompt_tokens.", seen.request.without_options("truncate_prompt_tokens")
    )


def field_changes(seen: Simulation) -> Iterator[Change]:
    options, steps = mended_fields(seen.request, seen.server)
    if steps:
        yield Change(sentence(steps), replace(seen.request, options=options))

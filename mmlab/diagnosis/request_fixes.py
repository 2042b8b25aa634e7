"""Fixes that edit a request's messages or prompt."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from mmlab.core.finding import Change
from mmlab.core.messages import Text, say
from mmlab.core.request import Message, Part, Request
from mmlab.models.family import Family
from mmlab.simulate.prompt import choose_renderer, developer_as_system
from mmlab.simulate.simulation import Simulation

# Other families' markers, which stay in prompts that were copied from their examples.
FOREIGN_MARKER = re.compile(
    r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<\|?image(?:_pad|_\d+|_soft_token)?\|?>"
    r"|<start_of_image>|<img>|\[IMG\]"
)
_OPENAI_FORMAT = {"content_format": "openai"}

Messages = tuple[Message, ...]


def _all_of(*steps: Text) -> Text:
    first, *rest = steps
    return say("fix.both", first=first, second=_all_of(*rest)) if rest else first


def _edit_text(request: Request, edit: Callable[[str], str]) -> Request:
    if request.prompt is not None:
        return replace(request, prompt=edit(request.prompt))
    return request.map_parts(lambda part: replace(part, text=edit(part.text)))


def _without_markers(text: str, family: Family) -> str:
    return FOREIGN_MARKER.sub("", text.replace(family.placeholder(), "").replace(family.marker, ""))


def without_images(request: Request) -> Request:
    def kept(parts: tuple[Part, ...]) -> tuple[Part, ...]:
        return tuple(part for part in parts if not part.image)

    messages = tuple(replace(message, parts=kept(message.parts)) for message in request.messages)
    return replace(request, messages=messages, attached=kept(request.attached))


def _lower_case_roles(messages: Messages) -> Messages:
    return tuple(replace(message, role=message.role.strip().lower()) for message in messages)


def _merged_turns(messages: Messages) -> Messages:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role:
            merged[-1] = Message(message.role, merged[-1].parts + message.parts)
        else:
            merged.append(message)
    return tuple(merged)


def _system_as_user(messages: Messages) -> Messages:
    renamed = (
        replace(message, role=message.role.replace("system", "user")) for message in messages
    )
    return _merged_turns(tuple(renamed))


def turn_changes(simulation: Simulation) -> Iterator[Change]:
    """Yield fixes for roles that the template refuses, each on top of those before it."""
    request, steps = simulation.request, []
    for step, edit in (
        (say("fix.lower-case-roles"), _lower_case_roles),
        (say("fix.developer-as-system"), developer_as_system),
        (say("fix.merge-turns"), _merged_turns),
        (say("fix.system-as-user"), _system_as_user),
    ):
        if (messages := edit(request.messages)) != request.messages:
            steps.append(step)
            request = replace(request, messages=messages)
            yield Change(_all_of(*steps), request=request)


def with_text_beside_images(message: Message) -> Message:
    """Add an empty text to a message of only images, which Guard 4's template would drop."""
    if {part.kind for part in message.parts} == {"image"}:
        return replace(message, parts=(*message.parts, Part("text")))
    return message


def _with_joined_texts(message: Message) -> Message:
    """Join a message's texts, since Gemma 3's template reads only a system message's first."""
    texts = [part.text for part in message.parts if not part.medium]
    if len(texts) < 2:
        return message
    media = (part for part in message.parts if part.medium)
    return replace(message, parts=(*media, Part("text", "\n".join(texts))))


def delivery_changes(simulation: Simulation) -> Iterator[Change]:
    """Yield fixes for content that the template leaves out."""
    use_openai_format = say("fix.openai-format")
    yield Change(use_openai_format, _OPENAI_FORMAT)
    for step, edit in (
        (say("fix.text-beside-images"), with_text_beside_images),
        (say("fix.join-texts"), _with_joined_texts),
    ):
        messages = tuple(map(edit, simulation.request.messages))
        if messages != simulation.request.messages:
            request = replace(simulation.request, messages=messages)
            yield Change(step, request=request)
            yield Change(_all_of(use_openai_format, step), _OPENAI_FORMAT, request)


def _with_one_marker_each(request: Request, family: Family) -> Request:
    """Return a chat without typed markers, or a raw prompt with one for each image."""
    if request.prompt is None:
        return _edit_text(request, lambda text: _without_markers(text, family))
    marker, images = family.placeholder(), len(request.images)
    texts = [text for part in request.prompt.split(marker) for text in FOREIGN_MARKER.split(part)]
    around, rest = texts[: images + 1], texts[images + 1 :]
    missing = marker * (images + 1 - len(around))
    return replace(request, prompt=missing + marker.join(around) + "".join(rest))


def _without_white_space_at_images(request: Request, family: Family) -> Request:
    marker = family.placeholder()

    def strip(text: str) -> str:
        *before_markers, last = text.split(marker)
        if not before_markers:
            return text if request.prompt is not None else text.strip()
        stripped = []
        for index, before in enumerate(before_markers):
            before = before.lstrip() if index else before
            # One newline before a marker is safe, and a turn's header needs it.
            keeps_newline = before.endswith("\n") and before.strip()
            stripped.append(before.rstrip() + "\n" if keeps_newline else before.rstrip())
        return marker.join([*stripped, last.lstrip()])

    return _edit_text(request, strip)


def _stripping_step(request: Request, family: Family) -> Text:
    """Say which text to strip. In a chat, the template adds newlines that the user never typed."""
    if request.prompt is not None or family.placeholder() in request.text:
        return say("fix.strip-around-markers")
    roles = [
        message.role
        for message in request.messages
        if any(part.text != part.text.strip() for part in message.parts)
    ]
    if len(set(roles)) == 1:
        return say("fix.strip-message", role=roles[0])
    return say("fix.strip-texts")


def boundary_changes(simulation: Simulation) -> Iterator[Change]:
    """Yield fixes for the markers, and for the white space beside them."""
    request, family, steps = simulation.request, simulation.server.family, []
    if not family.marker:  # the model's files are not available
        return
    if simulation.trace and simulation.trace.cause in ("marker-missing", "marker-extra"):
        request = _with_one_marker_each(request, family)
        if request.messages:
            steps.append(say("fix.type-no-markers"))
        else:
            steps.append(say("fix.write-markers", marker=family.placeholder()))
        yield Change(steps[0], request=request)
    use_openai_format, strip = say("fix.openai-format"), _stripping_step(request, family)
    stripped = _without_white_space_at_images(request, family)
    yield Change(_all_of(*steps, use_openai_format), _OPENAI_FORMAT, request)
    yield Change(_all_of(*steps, strip), request=stripped)
    yield Change(_all_of(*steps, use_openai_format, strip), _OPENAI_FORMAT, stripped)
    yield from delivery_changes(simulation)


def bos_changes(simulation: Simulation) -> Iterator[Change]:
    """Yield fixes that leave exactly one BOS token at the start."""
    request, bos = simulation.request, simulation.server.family.bos or ""
    ids, bare = request.prompt_token_ids, request.prompt
    if ids is not None:
        (bos_id,) = choose_renderer(simulation.server).tokenizer.encode(bos)
        start = next((index for index, token in enumerate(ids) if token != bos_id), len(ids))
        with_one = replace(request, prompt_token_ids=(bos_id, *ids[start:]))
        yield Change(say("fix.begin-ids", token=bos_id), request=with_one)
        return
    if bare is not None:
        while bare.startswith(bos):
            bare = bare.removeprefix(bos)
        yield Change(say("fix.remove-bos", bos=bos), request=replace(request, prompt=bare))
        yield Change(say("fix.begin-prompt", bos=bos), request=replace(request, prompt=bos + bare))
    for step, value in (
        (say("fix.special-tokens-off"), False),
        (say("fix.special-tokens-on"), True),
    ):
        yield Change(step, request=request.with_options(add_special_tokens=value))


def template_changes(simulation: Simulation) -> Iterator[Change]:
    """Yield the fix for a chat without a template, or for a raw prompt that skips it."""
    request, family = simulation.request, simulation.server.family
    if request.messages:
        yield Change(say("fix.pass-template"), {"chat_template": "template.jinja"})
        return
    text = _without_markers(request.prompt or "", family).removeprefix(family.bos or "")
    message = Message("user", (*request.attached, Part("text", text)))
    options = request.without_options("add_special_tokens").options
    chat = Request((message,), model=request.model, options=options)
    yield Change(say("fix.send-as-chat"), request=chat)


def truncation_changes(simulation: Simulation) -> Iterator[Change]:
    whole = simulation.request.without_options("truncate_prompt_tokens")
    yield Change(say("fix.do-not-truncate"), request=whole)

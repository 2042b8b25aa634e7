"""Writes the script that repeats a sweep on its worst prompt, with the LLM class or on a server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmlab.core.media import Image
from mmlab.core.releases import first_with
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.generate.engines.settings import (
    BASIC_SETTINGS,
    NGRAM_PROCESSOR,
    SAMPLING_NAMES,
    Settings,
)
from mmlab.generate.runs import badness
from mmlab.generate.sweep import Sweep
from mmlab.reports.images import file_name
from mmlab.reports.reproduction import Attempt
from mmlab.reports.script_parts import CHAT_OPTIONS, Media, llm_keywords, model_note
from mmlab.show.python_source import Source, literal
from mmlab.simulate.server import ASSUMED_SIZE

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_SENT = (
    *BASIC_SETTINGS,
    *("stop", "stop_token_ids", "ignore_eos", "min_tokens", "logit_bias", "repetition_detection"),
)
_PROMPT_KEYS = ("messages", "prompt", "prompt_token_ids", "multi_modal_data", *CHAT_OPTIONS)
_DROPPED_OPTIONS = (*SAMPLING_NAMES, "max_completion_tokens", "stream", "stream_options", "n")


def sweep_in(results: Sequence[Result]) -> Sweep | None:
    """Return the first sweep, which may be a triage's."""
    candidates = (getattr(result, "sweep", result) for result in results)
    return next((result for result in candidates if isinstance(result, Sweep)), None)


def _fields(settings: Settings, request: Request) -> dict[str, Any]:
    """Return how a row's body differs from _NEUTRAL. None leaves a setting to the server."""
    given = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
    fields = given | {name: value for name, value in settings.given().items() if name in _SENT}
    fields |= dict.fromkeys(settings.unset)
    if xargs := settings.vllm_xargs():
        fields["vllm_xargs"] = xargs
    if kwargs := request.processor_kwargs | settings.mm_processor_kwargs:
        fields["mm_processor_kwargs"] = kwargs
    return fields | ({"max_image_side": settings.max_image_side} if settings.max_image_side else {})


def _image_names(request: Request) -> list[str]:
    return [
        file_name(image.data) if image.data else f"image-{number}.png"
        for number, image in enumerate(request.images, 1)
    ]


def about_images(sweep: Sweep) -> str:
    """Return what a reader must know of the images that the script needs, if it needs any."""
    request = sweep.requests[sweep.worst_prompt()]
    names = ", ".join(dict.fromkeys(_image_names(request)))
    if all(image.data for image in request.images):
        return f"It needs {names} from the report's .zip beside it." if names else ""
    return (
        "The report lacks the images, which it has only with keep_images=True. Save yours beside "
        f"the script as {names}. Without them it sends plain images, and gets other answers."
    )


def _reference(request: Request, settings: dict[str, dict[str, Any]]) -> dict[str, str] | None:
    """Return the same request as transformers takes it, if it can."""
    if request.prompt_token_ids or request.clips or request.unjudged or request.uses_tools:
        return None

    def content(parts: Any) -> Any:
        if not request.images:
            return "\n".join(part.text for part in parts)
        return [{"type": "image"} if p.image else {"type": "text", "text": p.text} for p in parts]

    resolutions: dict[str, str] = {}
    for name, row in settings.items():
        resolutions.setdefault(
            repr((row.get("mm_processor_kwargs"), row.get("max_image_side"))), name
        )
    messages = [{"role": turn.role, "content": content(turn.parts)} for turn in request.messages]
    options = {"add_generation_prompt": request.options.get("add_generation_prompt", True)}
    return {
        "model_class": f"AutoModelFor{'ImageTextToText' if request.images else 'CausalLM'}",
        "processor_class": "AutoProcessor" if request.images else "AutoTokenizer",
        "messages": literal(messages, 4),
        "template_options": literal(options | request.option("chat_template_kwargs")),
        "settings": literal(list(resolutions.values()), 4),
        "images": literal(_image_names(request)),
    }


def _notes(sweep: Sweep, prompt: str, names: list[str], withheld: list[str]) -> Iterator[str]:
    which = (
        f" to “{prompt}”, the worst of its {len(sweep.prompts)} prompts,"
        if len(sweep.prompts) > 1
        else ""
    )
    basis = next((run.generation.basis for name in names for run in sweep.of(name)), sweep.basis)
    yield f"Generates the report's answers{which} again. The originals were {basis}."
    yield "Run it as it is for vLLM's LLM class, or give it a server's URL."
    if any(sweep.settings[name].mm_processor_kwargs for name in names):
        first = first_with("has_trust_kwargs_flag")
        yield f"From {first}, a server needs --trust-request-mm-kwargs."
    if any(sweep.settings[name].vllm_xargs() for name in names):
        yield f"A server needs --logits-processors {NGRAM_PROCESSOR}."
    if images := about_images(sweep):
        yield images
    if sweep.lacking:
        yield f"Left out, because vLLM lacks their settings: {', '.join(sweep.lacking)}."
    if others := [name for name in sweep.settings if name not in (*names, *sweep.lacking)]:
        yield f"Left out, because they ran on another engine: {', '.join(others)}."
    if withheld:
        yield f"Left out, because the report withholds their values: {', '.join(withheld)}."


def _request_source(request: Request, media: Media) -> str:
    names = iter(_image_names(request))

    def image(_: Image) -> Source:
        return Source(f'{"url" if request.messages else "picture"}("{next(names)}", side)')

    body = request.body(image, media.clip_url)
    if not request.messages and "prompt_token_ids" in body:
        body["prompt"] = body.pop("prompt_token_ids")
    return literal(body, 4)


def sweep_script(sweep: Sweep) -> str:
    prompt, media = sweep.worst_prompt(), Media()
    runs = sweep.only(prompt).runs
    # A prompt's own body may set values, so its runs know the settings best.
    rows = sweep.settings | {run.setting: run.generation.settings for run in runs}
    worst = max(runs, key=badness).setting if runs else next(iter(rows))
    names = [
        name
        for name in sweep.settings
        if name not in sweep.lacking and sweep.engines.get(name) == sweep.engines.get(worst)
    ]
    request = sweep.requests[prompt].without_options(*_DROPPED_OPTIONS)
    settings = {name: _fields(rows[name], request) for name in names}
    withheld = [name for name, value in request.options.items() if value is None]
    request = replace(request.without_options("mm_processor_kwargs", *withheld), model=None)
    deployment = sweep.deployment_of(worst)
    flags = llm_keywords(Attempt(request, deployment), pins_batch=False)
    if any("vllm_xargs" in row for row in settings.values()):
        flags["logits_processors"] = [NGRAM_PROCESSOR]
    server_only = [name for name in request.options if name not in CHAT_OPTIONS]
    server_only += {"repetition_detection"}.intersection(set().union(*settings.values()))
    server_only += ["prompt_token_ids"] if request.prompt_token_ids else []
    refusal = f"Give this script a server's URL, since it uses {', '.join(server_only)}."
    sizes = (image.upright().size if image.known else ASSUMED_SIZE for image in request.images)
    images = dict(zip(_image_names(request), sizes, strict=True))
    source = _request_source(request, media)
    return media.render(
        "sweep.py.jinja",
        [*_notes(sweep, prompt, names, withheld), *model_note(deployment.model)],
        [
            "json",
            "os",
            "sys",
            "urllib.error",
            "urllib.request",
            *(["base64", "io"] if images else []),
        ],
        model=literal(deployment.model),
        flags=literal(flags),
        seeds=literal(sweep.seeds),
        settings=literal(settings),
        images=literal(images) if images else "",
        request=source,
        has_xargs="logits_processors" in flags,
        is_chat=bool(request.messages),
        server_only=literal(refusal) if server_only else "",
        neutral=literal(_NEUTRAL),
        prompt_keys=literal(
            tuple(
                key
                for key in _PROMPT_KEYS
                if key in request.body(str) or key == "mm_processor_kwargs"
            )
        ),
        reference=_reference(request, settings),
    )

"""Writes a report's main script, which runs the fault and its control on vLLM's public API."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jinja2

from mmlab.core.media import Audio, Image, Video
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.generate.sweep import Sweep
from mmlab.models.names import LOCAL_MODEL
from mmlab.reports.images import file_name
from mmlab.reports.public_names import POLICY
from mmlab.reports.reproduction import WRONG_OUTPUT, Attempt, Reproduction
from mmlab.show.python_source import Source, comment, literal
from mmlab.simulate.clips import assumed
from mmlab.simulate.server import ASSUMED_SIZE

TIMEOUT = 120  # seconds
_BATCH_CODES = ("encoder-hang", "encoder-rejected", "item-over-batch")
# The LLM class runs into these just as a server does. Any other finding needs a server.
_ENGINE_CODES = (
    *WRONG_OUTPUT,
    *_BATCH_CODES,
    *("newline-merge", "marker-missing", "too-many-images", "image-size-rejected"),
    *("dtype-refused", "batch-too-small", "max-model-len-too-large", "placeholder-mismatch"),
)
_SERVER_FLAGS = ("chat_template_content_format", "trust_request_mm_kwargs")
_CHAT_OPTIONS = (
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
    *("mm_processor_kwargs", "tools"),
)
_SERVER_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "media_io_kwargs")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mmlab.reports"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


class _Media:
    """Writes each medium as a call that makes it, and notes which makers the script needs."""

    def __init__(self) -> None:
        self.makers: set[str] = set()
        self.uses: set[str] = set()

    def url(self, image: Image) -> Source:
        width, height = image.size if image.known else ASSUMED_SIZE
        self.makers.add("image")
        if image.data:
            self.makers.add("kept")
            return Source(f'kept("{file_name(image.data)}", {width}, {height})')
        return Source(f"image({width}, {height})")

    def pillow(self, image: Image) -> Source:
        self.uses.add("pillow")
        return Source(f'Image.new("RGB", {image.size if image.known else ASSUMED_SIZE}, "teal")')

    def clip_url(self, clip: Video | Audio) -> Source:
        self.makers.add(clip.modality)
        clip = assumed(clip)
        if isinstance(clip, Audio):
            return Source(f"audio({clip.seconds})")
        return Source(f"video{(*clip.size, clip.fps or 2)}")

    def array(self, clip: Video | Audio) -> Source:
        self.uses.add("numpy")
        clip = assumed(clip)
        if isinstance(clip, Audio):
            return Source(f'(numpy.zeros({round(16000 * clip.seconds)}, "float32"), 16000)')
        return Source(f'numpy.zeros({(clip.frames, clip.height, clip.width, 3)}, "uint8")')

    def body(self, request: Request) -> dict[str, Any]:
        options = {name: value for name, value in request.options.items() if value is not None}
        request = replace(request, model=None, options=options)
        if request.messages:
            return request.body(self.url, self.clip_url)
        return request.body(self.pillow, self.array)

    def for_llm(self, request: Request) -> Any:
        """Return the first argument of LLM.chat or LLM.generate."""
        kwargs = {"mm_processor_kwargs": request.processor_kwargs}
        body = self.body(replace(request, options=kwargs if request.processor_kwargs else {}))
        return body.get("messages", body)

    def reference(self, request: Request, takes_images: bool) -> dict[str, str] | None:
        """Return the same request as transformers takes it, if it can."""
        if request.prompt_token_ids or len(request.media) > len(request.images):
            return None
        messages = [
            {"role": message.role, "content": self._content(message.parts, takes_images)}
            for message in request.messages
        ]
        prompt: dict[str, Any] = {"text": request.prompt}
        if request.attached:
            prompt["images"] = [self.pillow(image) for image in request.images]
        return {
            "model_class": f"AutoModelFor{'ImageTextToText' if takes_images else 'CausalLM'}",
            "processor_class": "AutoProcessor" if takes_images else "AutoTokenizer",
            "messages": literal(messages, 8) if messages else "",
            "prompt": literal(prompt, 4),
        }

    def _content(self, parts: Any, takes_images: bool) -> Any:
        if not takes_images:
            return "\n".join(part.text for part in parts)
        return [
            {"type": "image", "url": self.url(part.image)}
            if part.image
            else {"type": "text", "text": part.text}
            for part in parts
        ]

    def render(self, template: str, notes: list[str], **values: Any) -> str:
        lines = "\n".join(map(comment, notes))
        values |= {"media": self.makers, "uses": self.uses, "notes": lines, "timeout": TIMEOUT}
        return _TEMPLATES.get_template(template).render(values)


def _keywords(attempt: Attempt, pins_batch: bool) -> dict[str, Any]:
    deployment = attempt.deployment
    flags = replace(deployment, other_flags={}).flags()
    keywords = {name: value for name, value in flags.items() if name not in _SERVER_FLAGS}
    for name, value in deployment.other_flags.items():
        if name in POLICY["engine_flags"] and value is not None:
            keywords[name] = value
            with suppress(TypeError, ValueError):
                keywords[name] = json.loads(value)  # a command line gives numbers as text
    if pins_batch and attempt.batch:  # the default depends on the GPU, and is larger for LLM
        keywords["max_num_batched_tokens"] = attempt.batch
    return keywords


def _chat_keywords(attempt: Attempt) -> dict[str, Any]:
    options, form = attempt.request.options, attempt.deployment.content_format
    if not attempt.request.messages:
        return {}
    keywords = {name: options[name] for name in _CHAT_OPTIONS if options.get(name) is not None}
    return keywords if form == "auto" else keywords | {"chat_template_content_format": form}


def _attempts(reproduction: Reproduction) -> dict[str, Attempt]:
    """Return the script's cases. A control on another release needs another environment."""
    assert reproduction.failing
    ours, control = reproduction.failing.deployment, reproduction.control
    if control and (control.deployment.vllm, control.deployment.transformers) == (
        ours.vllm,
        ours.transformers,
    ):
        return {"request": reproduction.failing, "control": control}
    return {"request": reproduction.failing}


def _needs_server(reproduction: Reproduction) -> bool:
    attempts = _attempts(reproduction).values()
    if any(attempt.deployment.offline or attempt.request.attached for attempt in attempts):
        return False
    if any(name in attempt.request.options for attempt in attempts for name in _SERVER_OPTIONS):
        return True
    forms = {bool(attempt.request.messages) for attempt in attempts}
    return len(forms) > 1 or (
        reproduction.finding is not None and reproduction.finding.code not in _ENGINE_CODES
    )


def _model_note(model: str) -> list[str]:
    return [f"Replace {model} with the model's folder."] if model == LOCAL_MODEL else []


def _notes(reproduction: Reproduction) -> list[str]:
    assert reproduction.failing
    deployment, finding = reproduction.failing.deployment, reproduction.finding
    versions = {"vLLM": deployment.vllm, "transformers": deployment.transformers}
    stated = " and ".join(f"{name} {value}" for name, value in versions.items() if value)
    subject = f"Reproduces {finding.code}" if finding else "mmlab found no fault in this request"
    notes = [f"{subject} on {stated}." if stated else f"{subject}."]
    if finding and not reproduction.is_shown:
        notes.append("mmlab knows no request that triggers it, so this one may pass.")
    if finding and reproduction.control:
        same = "control" in _attempts(reproduction)
        notes.append(f"Control: {finding.fix}{'' if same else ' Then run this again.'}")
    return notes + _model_note(deployment.model)


def _constants(cases: dict[str, list[Any]], name: str) -> dict[str, str]:
    """Return the script's constants, with a request that both cases share written once."""
    shared = cases["request"][1]
    named = {
        key: [Source(name) if item == shared else item for item in case]
        for key, case in cases.items()
    }
    return {name: literal(shared), "CASES": literal(named)}


def _server_script(reproduction: Reproduction, media: _Media) -> str:
    cases = {}
    for name, attempt in _attempts(reproduction).items():
        deployment = replace(attempt.deployment, use_v1=None, allow_long_max_model_len=None)
        request = attempt.request
        if request.options.get("stream"):  # the script reads one whole answer
            request = request.without_options("stream", "stream_options")
        body = {"model": deployment.model} | media.body(request)
        if "prompt_token_ids" in body:
            body["prompt"] = body.pop("prompt_token_ids")
        variables = [f"{key}={value}" for key, value in attempt.deployment.variables().items()]
        prefix = ["env", *variables] if variables else []
        cases[name] = [" ".join([*prefix, deployment.command()]), body]
    constants = _constants(cases, "BODY")
    return media.render("server.py.jinja", _notes(reproduction), constants=constants)


def _llm_script(reproduction: Reproduction, media: _Media) -> str:
    assert reproduction.failing
    attempts, request = _attempts(reproduction), reproduction.failing.request
    code = reproduction.finding.code if reproduction.finding else None
    compares = code is None or code in WRONG_OUTPUT
    sampling = {"temperature": 0, "max_tokens": 64}
    if not compares:
        sampling = {
            name: value
            for name, value in request.options.items()
            if name in POLICY["sampling_options"] and value is not None
        }
    cases = {
        name: [_keywords(attempt, code in _BATCH_CODES), media.for_llm(attempt.request)]
        for name, attempt in attempts.items()
    }
    has_chat_options = any(map(_chat_keywords, attempts.values()))
    if has_chat_options:
        for name, attempt in attempts.items():
            cases[name].append(_chat_keywords(attempt))
    reference = media.reference(request, reproduction.takes_images) if compares else None
    if reference and reference["messages"] == literal(cases["request"][1], 8):
        reference["messages"] = "MESSAGES"
    constants = _constants(cases, "MESSAGES" if request.messages else "PROMPT")
    arguments = ", ".join(f"{name}={literal(value)}" for name, value in sampling.items())
    method = "chat" if request.messages else "generate"
    if len({bool(attempt.request.messages) for attempt in attempts.values()}) > 1:
        call = "(llm.chat if isinstance(request, list) else llm.generate)"
    else:
        call = f"llm.{method}"
    variables = reproduction.failing.deployment.variables()
    return media.render(
        "llm.py.jinja",
        _notes(reproduction),
        reference=reference,
        model=literal(reproduction.failing.deployment.model),
        constants=constants,
        call=call,
        sampling=arguments,
        has_chat_options=has_chat_options,
        variables=literal(variables) if variables else "",
    )


def _sweep_script(sweep: Sweep) -> str:
    media = _Media()
    left_out = ("seed", "logprobs", "top_logprobs", "unset", "repetition_detection")
    settings = {
        name: {key: value for key, value in setting.given().items() if key not in left_out}
        | {"max_tokens": setting.max_tokens}
        for name, setting in sweep.settings.items()
        if name not in sweep.lacking
    }
    prompts = sweep.prompts or {"prompt": sweep.request}
    notes = [f"Generates the report's answers again. The originals were {sweep.basis}."]
    model = sweep.basis.model.partition(" (")[0]
    notes += _model_note(model)
    if sweep.lacking:
        notes.append(f"Left out, because vLLM lacks their settings: {', '.join(sweep.lacking)}.")
    return media.render(
        "sweep.py.jinja",
        notes,
        prompts=literal({name: media.for_llm(prompt) for name, prompt in prompts.items()}),
        reference=media.reference(sweep.request, takes_images=bool(sweep.request.images)),
        model=literal(model),
        settings=literal(settings),
        seeds=literal(sweep.seeds),
    )


def script_of(reproduction: Reproduction | None, results: Sequence[Result]) -> str | None:
    """Return the script for the report's finding, or else its sweep, or else its request."""
    candidates = (getattr(result, "sweep", result) for result in results)  # a triage has one
    sweep = next((result for result in candidates if isinstance(result, Sweep)), None)
    if reproduction and reproduction.failing and (reproduction.finding or not sweep):
        return (_server_script if _needs_server(reproduction) else _llm_script)(
            reproduction, _Media()
        )
    return _sweep_script(sweep) if sweep else None

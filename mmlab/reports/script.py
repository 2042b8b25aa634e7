"""Writes a report's main script, which runs the fault and its control on vLLM's public API."""

import json
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import jinja2

from mmlab.core.finding import Finding
from mmlab.core.media import Audio, Image, Video
from mmlab.core.request import Request
from mmlab.generate.sweep import Sweep
from mmlab.models.names import LOCAL_MODEL
from mmlab.reports.images import file_name
from mmlab.reports.public_names import POLICY
from mmlab.reports.reproduction import WRONG_OUTPUT, Attempt, Reproduction
from mmlab.reports.stored import Contents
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
# The standard modules that each maker in parts.jinja needs.
_MODULES = {
    "image": ("base64", "io"),
    "kept": ("os",),
    "video": ("base64", "tempfile"),
    "audio": ("base64", "io", "wave"),
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mmlab.reports"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


class _Media:
    """Writes each medium as a call that makes it, and notes what the script needs for that."""

    def __init__(self) -> None:
        self.needs: set[str] = set()  # makers, and the packages "pillow" and "numpy"

    def url(self, image: Image) -> Source:
        width, height = image.size if image.known else ASSUMED_SIZE
        self.needs |= {"image", "pillow"}
        if image.data:
            self.needs.add("kept")
            return Source(f'kept("{file_name(image.data)}", {width}, {height})')
        return Source(f"image({width}, {height})")

    def pillow(self, image: Image) -> Source:
        self.needs.add("pillow")
        return Source(f'Image.new("RGB", {image.size if image.known else ASSUMED_SIZE}, "teal")')

    def clip_url(self, clip: Video | Audio) -> Source:
        self.needs.add(clip.modality)
        clip = assumed(clip)
        if isinstance(clip, Audio):
            return Source(f"audio({clip.seconds})")
        return Source(f"video{(*clip.size, clip.fps or 2)}")

    def array(self, clip: Video | Audio) -> Source:
        self.needs.add("numpy")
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

    def render(self, template: str, notes: list[str], modules: list[str], **values: Any) -> str:
        """Return a script. `modules` are the standard modules that its template needs."""
        imports = set(modules).union(*(_MODULES.get(need, ()) for need in self.needs))
        return _TEMPLATES.get_template(template).render(
            values,
            imports=sorted(imports),
            needs=self.needs,
            notes="\n".join(map(comment, notes)),
            timeout=TIMEOUT,
        )


def _keywords(attempt: Attempt, pins_batch: bool) -> dict[str, Any]:
    """Return the deployment's flags as the LLM class takes them."""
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


def _model_note(model: str) -> list[str]:
    return [f"Replace {model} with the model's folder."] if model == LOCAL_MODEL else []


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
    return notes + _model_note(deployment.model)


def _constants(cases: dict[str, list[Any]], name: str) -> dict[str, str]:
    """Return the script's constants, with a request that both cases share written once."""
    shared = cases["request"][1]
    named = {
        key: [Source(name) if item == shared else item for item in case]
        for key, case in cases.items()
    }
    return {name: literal(shared), "CASES": literal(named)}


def _server_script(reproduction: Reproduction, attempts: dict[str, Attempt]) -> str:
    media, cases = _Media(), {}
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
    media, cases = _Media(), {}
    for name, attempt in attempts.items():
        cases[name] = [_keywords(attempt, code in _BATCH_CODES), media.for_llm(attempt.request)]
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
        modules=[],
        prompts=literal({name: media.for_llm(prompt) for name, prompt in prompts.items()}),
        reference=media.reference(sweep.request, takes_images=bool(sweep.request.images)),
        model=literal(model),
        settings=literal(settings),
        seeds=literal(sweep.seeds),
    )


def script_of(contents: Contents) -> str | None:
    """Return the script for the report's finding, or else its sweep, or else its request."""
    # A triage holds a sweep.
    candidates = (getattr(result, "sweep", result) for result in contents.results)
    sweep = next((result for result in candidates if isinstance(result, Sweep)), None)
    reproduction = contents.reproduction
    if reproduction and reproduction.failing and (reproduction.finding or not sweep):
        attempts = _attempts(reproduction.failing, reproduction.control)
        if _needs_server(reproduction.finding, attempts):
            return _server_script(reproduction, attempts)
        return _llm_script(reproduction, attempts)
    return _sweep_script(sweep) if sweep else None

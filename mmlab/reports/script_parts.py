"""What a report's scripts share: their media, their flags and their templates."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jinja2

from mmlab.core.media import Audio, Image, Video
from mmlab.core.request import Request
from mmlab.models.names import LOCAL_MODEL
from mmlab.reports.images import file_name
from mmlab.reports.public_names import POLICY
from mmlab.reports.reproduction import Attempt
from mmlab.show.python_source import Source, comment, literal
from mmlab.simulate.clips import assumed
from mmlab.simulate.server import ASSUMED_SIZE

TIMEOUT = 120  # seconds
_SERVER_FLAGS = ("chat_template_content_format", "trust_request_mm_kwargs")
CHAT_OPTIONS = (
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
    *("mm_processor_kwargs", "tools"),
)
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


class Media:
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


def llm_keywords(attempt: Attempt, pins_batch: bool) -> dict[str, Any]:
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


def model_note(model: str) -> list[str]:
    return [f"Replace {model} with the model's folder."] if model == LOCAL_MODEL else []

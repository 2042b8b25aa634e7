"""The faults that change a request on its way to the model, each in the forms that it takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import PIL.Image

from mmlab.core.media import Image, to_png
from mmlab.core.messages import say
from mmlab.core.patches import upright_pixels
from mmlab.core.request import Message, Part, Request

Change = Callable[[Request], Request]
Parts = tuple[Part, ...]


def _change_parts(change: Callable[[Parts], Parts]) -> Change:
    def changed(request: Request) -> Request:
        messages = (Message(turn.role, change(turn.parts), turn.extra) for turn in request.messages)
        return replace(request, messages=tuple(messages))

    return changed


def _images(parts: Parts) -> Parts:
    return tuple(part for part in parts if part.image)


def _texts(parts: Parts) -> Parts:
    return tuple(part for part in parts if not part.image)


def _at_other_end(parts: Parts) -> Parts:
    if parts and parts[0].image:
        return _texts(parts) + _images(parts)
    return _images(parts) + _texts(parts)


def _in_front(parts: Parts) -> Parts:
    """Return the parts as vLLM's string content format lays them out."""
    if not _images(parts):
        return parts
    ordered = _images(parts) + _texts(parts)
    return tuple(item for part in ordered for item in (part, Part.of("\n")))[:-1]


def change_pixels(change: Callable[[PIL.Image.Image], PIL.Image.Image]) -> Change:
    """Return a function that applies `change` to each upright image of a request."""

    def changed(image: Image) -> Image:
        picture = change(upright_pixels(image))
        return Image(*picture.size, data=to_png(picture))

    return lambda request: request.map_images(changed)


def _scaled(share: float, picture: PIL.Image.Image) -> PIL.Image.Image:
    width, height = (max(1, round(side * share)) for side in picture.size)
    return picture.resize((width, height))


def _rotated(degrees: int, picture: PIL.Image.Image) -> PIL.Image.Image:
    return picture.rotate(degrees, expand=True)


# For each fault, its forms by their description. `with_fault` injects the first.
IMAGE_FAULTS: dict[str, dict[str, Change]] = {
    "image-dropped": {"": _change_parts(_texts)},
    "image-moved": {
        say("faults.other-end"): _change_parts(_at_other_end),
        say("faults.in-front"): _change_parts(_in_front),
    },
    "image-rotated": {
        say("faults.rotated", degrees=degrees): change_pixels(partial(_rotated, degrees))
        for degrees in (90, 180, 270)
    },
    "image-bgr": {"": change_pixels(lambda picture: PIL.Image.merge("RGB", picture.split()[::-1]))},
    "image-resolution": {
        say("faults.scaled", share=share): change_pixels(partial(_scaled, share))
        for share in (0.25, 0.5)
    },
}


def with_image_faults(request: Request, faults: tuple[str, ...]) -> Request:
    """Return the request with the first form of each image fault among these."""
    for fault in faults:
        if fault in IMAGE_FAULTS:
            request = next(iter(IMAGE_FAULTS[fault].values()))(request)
    return request


def wrong_templates(marker: str) -> dict[str, Change]:
    """Return the usual wrong chat templates by their description. `marker` stands for an image."""

    def template(turn: str, end: str, name_role: Callable[[str], str] = str) -> Change:
        def rendered(request: Request) -> Request:
            if not request.messages:
                return request
            turns = (
                turn.format(
                    role=name_role(message.role),
                    content="".join(marker if part.image else part.text for part in message.parts),
                )
                for message in request.messages
            )
            return Request(
                prompt="".join(turns) + end,
                attached=_images(request.parts),
                options={"add_special_tokens": False} | request.options,
            )

        return rendered

    return {
        say("faults.run-together"): template("{content}", ""),
        say("faults.no-generation-prompt"): partial(
            Request.with_options, add_generation_prompt=False
        ),
        say("faults.chatml"): template(
            "<|im_start|>{role}\n{content}<|im_end|>\n", "<|im_start|>assistant\n"
        ),
        say("faults.vicuna"): template("{role}: {content}\n", "ASSISTANT:", str.upper),
    }

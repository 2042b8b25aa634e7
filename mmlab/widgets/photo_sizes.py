"""The controls that resize the chosen photo, or change the chosen video.

A verdict needs only a resized photo's size. Its pixels are resampled when something asks for them.
"""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ipywidgets as w
import PIL.ImageOps

from mmlab.core.errors import MmlabError
from mmlab.core.media import Image, Medium, open_picture
from mmlab.read.images import read_image
from mmlab.read.media import read_medium
from mmlab.widgets.call import Named, api
from mmlab.widgets.cards import Card, CardList
from mmlab.widgets.controls import button, field, reveal, styled
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.spelling import is_sample, medium_literal, on_disk, version_of

Size = tuple[int, int]
_MAX_RESIZED_PIXELS = 50_000_000  # a larger copy takes many seconds, so only its size is used


@lru_cache(maxsize=4)
def _resampled(path: str, version: object, rotate: bool, size: Size) -> Image:
    with open_picture(path) as picture:
        return read_image(
            (PIL.ImageOps.exif_transpose(picture) if rotate else picture).resize(size)
        )


def _as_text(clip: Medium) -> str:
    return "" if isinstance(clip, Image) else clip.path or clip.spelled or ""


class PhotoSizes:
    def __init__(self, explorer: Explorer, media: CardList, rotates: Callable[[], bool]) -> None:
        """`rotates` tells whether the chosen release applies a photo's EXIF rotation."""
        self._explorer, self._media, self._rotates = explorer, media, rotates
        self._sides = [w.IntText(**styled(name, 115)) for name in ("width", "height")]
        self._clip = field("video", "", 260, "a path, or 1280x720x900@30")
        self._restore = button("Undo the resize", lambda: explorer.act(lambda: self.resize(None)))
        self._is_updating = False
        self.widgets = [*self._sides, self._restore, self._clip]
        for control in (*self._sides, self._clip):
            explorer.controls[control.description] = control
            control.observe(self._on_edit, "value")

    def received(self, image: Image) -> Image:
        """Return a photo before any resizing, rotated as the release rotates it."""
        return image.upright() if self._rotates() else image

    def resize(self, size: Size | None, card: Card | None = None) -> None:
        card = card or self._media.chosen
        if card and isinstance(card.medium, Image):
            if size and not card.medium.has_pixels and min(size) > 0:
                card.put(read_image(size))
            else:
                card.size = None if size == self.received(card.medium).size else size

    def _file_to_resample(self, card: Card) -> tuple[str, object, bool, Size] | None:
        image, size = card.medium, card.size
        if not (size and isinstance(image, Image) and image.has_pixels):
            return None
        if size[0] * size[1] > _MAX_RESIZED_PIXELS:
            return None
        path = on_disk(image).path
        return path, version_of(path), self.received(image) != image, size

    def _argument(self, card: Card) -> Any:
        card.reread()
        medium = card.medium
        if card.size is None:
            if not medium.known:
                raise MmlabError(
                    f"One {medium.modality} is only a URL. Add its file, or type its size."
                )
            if isinstance(medium, Image) and not medium.has_pixels:
                return self.received(medium).size
            return medium_literal(medium)
        file = self._file_to_resample(card)
        if file is None:
            return card.size
        path, version, rotate, size = file
        name = api("sample", os.path.basename(path)) if is_sample(medium) else path
        source, imports = f"PIL.Image.open({name!r})", "import PIL.Image"
        if rotate:
            source = f"exif_transpose({source})"
            imports += "\nfrom PIL.ImageOps import exif_transpose"
        return Named(f"{source}.resize({size})", size, imports, version)

    def argument(self) -> Any:
        """Return the media as the first argument of `budget`."""
        arguments = list(map(self._argument, self._media.cards))
        return arguments[0] if len(arguments) == 1 else arguments

    def with_pixels(self, images: tuple[Image, ...]) -> tuple[Image, ...]:
        """Return the images of a result, with the pixels of those that were resized."""
        cards = [card for card in self._media.cards if isinstance(card.medium, Image)]
        files = map(self._file_to_resample, cards)
        return tuple(
            _resampled(*file) if file else image for file, image in zip(files, images, strict=True)
        )

    def show(self) -> None:
        """Show the controls for the chosen medium, with its size."""
        card = self._media.chosen
        image = card.medium if card and isinstance(card.medium, Image) else None
        self._is_updating = True
        if card and image:
            sides = card.size or self.received(image).size
            for box, side in zip(self._sides, sides, strict=True):
                box.value = side
        self._clip.value = _as_text(card.medium) if card else ""
        self._clip.description = card.medium.modality if card and not image else "video"
        self._is_updating = False
        for box in self._sides:
            reveal(box, image)
        reveal(self._clip, card and not image)
        reveal(self._restore, card and card.size and image and image.has_pixels)

    def _on_edit(self, change: Any) -> None:
        def apply() -> None:
            if change.owner is not self._clip:
                self.resize((self._sides[0].value, self._sides[1].value))
            elif self._media.chosen:
                self._media.chosen.put(read_medium(change.new.strip().strip("\"'")))

        if not self._is_updating:
            self._explorer.act(apply)

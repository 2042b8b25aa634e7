"""A request's images, and the controls that resize one of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import ipywidgets as w
import PIL.ImageOps

from mmlab.core.errors import MmlabError
from mmlab.core.media import Image, open_picture
from mmlab.read.images import read_image
from mmlab.widgets.call import Named, api
from mmlab.widgets.controls import button, reveal, row, styled
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.spelling import image_literal, is_sample, on_disk, version_of

Size = tuple[int, int]
_SLIDER_END = 8192
_MAX_RESIZED_PIXELS = 50_000_000  # a larger copy takes many seconds, so only its size is used


@lru_cache(maxsize=4)
def _resized(path: str, version: object, rotate: bool, size: Size) -> Named:
    name = api("sample", os.path.basename(path)) if is_sample(Image(path=path)) else path
    source = f"PIL.Image.open({name!r})"
    with open_picture(path) as picture:
        if rotate:
            picture, source = PIL.ImageOps.exif_transpose(picture), f"exif_transpose({source})"
        image = read_image(picture.resize(size))
    imports = "import PIL.Image" + ("\nfrom PIL.ImageOps import exif_transpose" if rotate else "")
    return Named(f"{source}.resize({size})", image, imports, version)


@dataclass(frozen=True)
class _Photo:
    image: Image
    received: Size  # its own size as the release reads it, which may follow an EXIF rotation
    size: Size | None = None  # as set by the controls

    def argument(self) -> Any:
        if self.size is None:
            if not self.image.known:
                raise MmlabError("An image is only a URL. Set its size, or give the file.")
            if self.image.rotated and not self.image.has_pixels:
                return self.received
            return image_literal(self.image)
        width, height = read_image(self.size).size
        if not self.image.has_pixels or width * height > _MAX_RESIZED_PIXELS:
            return self.size
        path = on_disk(self.image).path
        return _resized(path, version_of(path), self.received != self.image.size, self.size)


class PhotoSizes:
    def __init__(self, explorer: Explorer, images: Sequence[Image], chosen: int) -> None:
        self._explorer = explorer
        self._which = explorer.controls["image"] = w.Dropdown(**styled("image to resize", 320))
        self._sides = [w.IntText(**styled(name, 140)) for name in ("width", "height")]
        self._sliders = [
            w.IntSlider(min=1, readout=False, continuous_update=False, layout={"width": "170px"})
            for _ in self._sides
        ]
        self._restore = button("Reset the size", lambda: explorer.act(lambda: self.resize(None)))
        self._drop = button("Remove this image", lambda: explorer.act(self._drop_chosen))
        self._is_updating = False
        self.load(images, chosen)
        for side, slider in zip(self._sides, self._sliders, strict=True):
            explorer.controls[side.description] = side
            side.observe(self._on_side, "value")
            slider.observe(lambda change, side=side: self._on_slider(side, change.new), "value")
        self._which.observe(self._on_choice, "index")
        width, height = (row(*pair) for pair in zip(self._sides, self._sliders, strict=True))
        self.widget = row(self._which, width, height, self._restore, self._drop)

    @property
    def photo(self) -> Image:
        """The chosen image before any resizing, rotated as the release rotates it."""
        photo = self._photos[self.chosen]
        return replace(photo.image, width=photo.received[0], height=photo.received[1])

    @property
    def has_urls(self) -> bool:
        return any(not photo.image.known and not photo.size for photo in self._photos)

    def __len__(self) -> int:
        return len(self._photos)

    def load(self, images: Sequence[Image], chosen: int = 0) -> None:
        self._photos = [_Photo(image, image.size) for image in images]
        self.chosen = chosen
        self._show()

    def fill(self, photos: Sequence[Image]) -> None:
        """Use the photos for the images that are only URLs, and add the rest."""
        given = iter(photos)
        images = [photo.image for photo in self._photos]
        images = [image if image.known else next(given, image) for image in images]
        self.load([*images, *given])

    def resize(self, size: Size | None, index: int | None = None) -> None:
        index = self.chosen if index is None else index
        photo = self._photos[index]
        self._photos[index] = replace(photo, size=None if size == photo.received else size)
        self._show()

    def follow(self, received: Sequence[Image]) -> None:
        """Show each photo's size as the release has read it."""
        self._photos = [
            photo if photo.size else replace(photo, received=image.size)
            for photo, image in zip(self._photos, received, strict=True)
        ]
        self._show()

    def argument(self) -> Any:
        arguments = [photo.argument() for photo in self._photos]
        return arguments[0] if len(arguments) == 1 else arguments

    def _show(self) -> None:
        self._is_updating = True
        photo, several = self._photos[self.chosen], len(self._photos) > 1
        self._which.options = [
            f"{number}. {item.image.name or 'image'}" for number, item in enumerate(self._photos, 1)
        ]
        self._which.index = self.chosen
        sides = photo.size or photo.received
        for box, slider, side in zip(self._sides, self._sliders, sides, strict=True):
            slider.max = max(_SLIDER_END, side)
            box.value = slider.value = side
        reveal(self._which, several)
        reveal(self._drop, several)
        reveal(self._restore, photo.size and photo.image.has_pixels)
        self._is_updating = False

    def _on_side(self, _change: object) -> None:
        if not self._is_updating:
            self._explorer.act(lambda: self.resize((self._sides[0].value, self._sides[1].value)))

    def _on_slider(self, side: Any, value: int) -> None:
        if not self._is_updating:
            side.value = value

    def _on_choice(self, _change: object) -> None:
        if not self._is_updating:
            self.chosen = self._which.index
            self._explorer.act(self._show)

    def _drop_chosen(self) -> None:
        del self._photos[self.chosen]
        self.chosen = 0
        self._show()

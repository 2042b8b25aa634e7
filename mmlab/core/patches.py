"""Which pixels each of an image's embeddings stands for."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from mmlab.core.media import DAMAGED, Image, open_picture

Boxes = NDArray[np.float64]  # a row a box: left, top, right, bottom
_ORIENTATION = 0x0112
_TURN = PIL.Image.Transpose
# For each EXIF orientation: Pillow's transpose, then how to undo it (mirror x, mirror y, swap).
_TURNS = {
    2: (_TURN.FLIP_LEFT_RIGHT, True, False, False),
    3: (_TURN.ROTATE_180, True, True, False),
    4: (_TURN.FLIP_TOP_BOTTOM, False, True, False),
    5: (_TURN.TRANSPOSE, False, False, True),
    6: (_TURN.ROTATE_270, True, False, True),
    7: (_TURN.TRANSVERSE, True, True, True),
    8: (_TURN.ROTATE_90, False, True, True),
}


@dataclass(frozen=True)
class Region:
    """One picture that the vision encoder gets. Any part outside the image is padding."""

    kind: Literal["whole image", "tile", "crop", "global tile"]
    left: float
    top: float
    width: float
    height: float
    rows: int  # of embeddings, which are in reading order
    columns: int

    @property
    def embeddings(self) -> int:
        return self.rows * self.columns

    @property
    def is_part(self) -> bool:
        return self.kind in ("tile", "crop")

    def boxes(self) -> Boxes:
        """Return the box of each of the region's embeddings."""
        xs = np.linspace(self.left, self.left + self.width, self.columns + 1)
        ys = np.linspace(self.top, self.top + self.height, self.rows + 1)
        row, column = np.divmod(np.arange(self.embeddings), self.columns)
        return np.stack([xs[column], ys[row], xs[column + 1], ys[row + 1]], axis=1)


@dataclass(frozen=True)
class Patches:
    """An image as the processor gets it, and its regions in the order of the prompt."""

    width: int
    height: int
    embeddings: int
    regions: tuple[Region, ...]  # empty where they are not known
    orientation: int = 1  # the EXIF orientation that vLLM applies; 1 leaves the image as stored

    def region_names(self) -> list[str]:
        """Return a name for each region, with tiles and crops numbered."""
        names, number = [], 0
        for region in self.regions:
            if region.is_part:
                number += 1
            names.append(f"{region.kind} {number}" if region.is_part else region.kind)
        return names

    def boxes(self) -> Boxes:
        """Return each embedding's box on the image as the processor gets it, padding included."""
        return np.concatenate([np.empty((0, 4)), *(region.boxes() for region in self.regions)])

    def stored_boxes(self) -> Boxes:
        """Return the boxes on the pixels as the file stores them, with the padding cut off."""
        limits = (self.width, self.height, self.width, self.height)
        left, top, right, bottom = np.minimum(self.boxes(), limits).T
        _, mirror_x, mirror_y, swap = _TURNS.get(self.orientation, (None, False, False, False))
        if mirror_x:
            left, right = self.width - right, self.width - left
        if mirror_y:
            top, bottom = self.height - bottom, self.height - top
        return np.stack([top, left, bottom, right] if swap else [left, top, right, bottom], axis=1)

    def picture(self, image: Image, within: int) -> PIL.Image.Image:
        """Return the image, rotated as the processor gets it. One without a file is blank."""
        if not image.has_pixels:
            return Image(self.width, self.height).pixels(within)
        if self.orientation not in _TURNS:
            return image.pixels(within)
        turn, _, _, swap = _TURNS[self.orientation]
        width, height = (self.height, self.width) if swap else (self.width, self.height)
        return replace(image, width=width, height=height).pixels(within).transpose(turn)


def orientation_of(image: Image) -> int:
    """Return the EXIF orientation in the image's header."""
    if not image.has_pixels:
        return 6 if image.rotated else 1  # 6 is how a phone stores an upright photo
    try:
        with open_picture(image.data or image.path) as file:
            if file.format == "TIFF":  # Pillow rotates a TIFF as it opens it
                return 1
            tag = PIL.Image.Image.getexif(file).get(_ORIENTATION)
    except DAMAGED:
        return 1
    return tag if tag in _TURNS else 1


def upright_pixels(image: Image) -> PIL.Image.Image:
    """Return all of the image's pixels, rotated as its EXIF orientation asks."""
    if not image.has_pixels:
        return image.upright().pixels()
    upright = Patches(*image.upright().size, 0, (), orientation_of(image))
    return upright.picture(image, max(image.size))


def grid_of(
    kind: Literal["tile", "crop"], grid: tuple[int, int], size: tuple[float, float], side: int
) -> list[Region]:
    """Return regions of one size in reading order, each with `side` × `side` embeddings."""
    (rows, columns), (width, height) = grid, size
    return [
        Region(kind, column * width, row * height, width, height, side, side)
        for row in range(rows)
        for column in range(columns)
    ]

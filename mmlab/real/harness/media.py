"""Makes images and videos of given sizes. All differ, so that none comes from a cache."""

import base64
import io
import itertools
import struct
from fractions import Fraction
from typing import Any

import numpy as np
from machine import find
from PIL import Image

_ALL_FRAMES = "video/x-all-frames"
_FRAMES_FPS = 2.0  # what vLLM assumes for frames without timestamps
_colours = itertools.count(1)


def _url(kind: str, *files: bytes) -> str:
    return f"data:{kind};base64," + ",".join(base64.b64encode(file).decode() for file in files)


def _image(spec: dict[str, Any], offline: bool) -> Any:
    picture = Image.new("P", tuple(spec["size"]))
    picture.putpalette(next(_colours).to_bytes(3, "big"))
    exif = Image.Exif()
    exif[0x0112] = 6 if spec["rotated"] else 1
    file = io.BytesIO()
    picture.save(file, "PNG", exif=exif, compress_level=1, bits=1)
    return Image.open(file).convert("RGB") if offline else _url("image/png", file.getvalue())


def _chunk(name: bytes, data: bytes) -> bytes:
    return name + struct.pack("<I", len(data)) + data + b"\0" * (len(data) % 2)


def _avi(jpeg: bytes, width: int, height: int, frames: int, fps: float, title: bytes) -> bytes:
    """Return a Motion JPEG file. That format takes any size and rate, and needs no encoder."""
    rate = Fraction(fps).limit_denominator(100_000)
    header = struct.pack(
        "<14I", round(1e6 / fps), 0, 0, 16, frames, 0, 1, 0, width, height, *[0] * 4
    )
    timing = (rate.denominator, rate.numerator, 0, frames)
    stream = b"vidsMJPG" + struct.pack("<12I", 0, 0, 0, *timing, *[0] * 5)
    bitmap = struct.pack("<3I2H4s5I", 40, width, height, 1, 24, b"MJPG", *[0] * 5)
    streams = _chunk(b"LIST", b"strl" + _chunk(b"strh", stream) + _chunk(b"strf", bitmap))
    frame = _chunk(b"00dc", jpeg)
    entries = (struct.pack("<3I", 16, 4 + n * len(frame), len(jpeg)) for n in range(frames))
    parts = [
        _chunk(b"LIST", b"hdrl" + _chunk(b"avih", header) + streams),
        _chunk(b"JUNK", title),
        _chunk(b"LIST", b"movi" + frame * frames),
        _chunk(b"idx1", b"".join(b"00dc" + entry for entry in entries)),
    ]
    return _chunk(b"RIFF", b"AVI " + b"".join(parts))


def _video(spec: dict[str, Any], offline: bool) -> Any:
    (width, height, frames), number = spec["size"], next(_colours)
    grey, file = number * 8 % 256, io.BytesIO()
    if offline:
        metadata = {"total_num_frames": frames, "fps": _FRAMES_FPS, "do_sample_frames": False}
        metadata |= {"frames_indices": list(range(frames)), "duration": frames / _FRAMES_FPS}
        return np.full((frames, height, width, 3), grey, np.uint8), metadata
    Image.new("L", (width, height), grey).save(file, "JPEG", optimize=True)
    if spec["stills"]:
        return _url("video/jpeg", *[file.getvalue()] * frames)
    data = _avi(file.getvalue(), width, height, frames, spec["fps"] or _FRAMES_FPS, b"%d" % number)
    return _url("video/x-msvideo" if spec["fps"] else _ALL_FRAMES, data)


def with_media(value: Any, offline: bool) -> Any:
    """Return the request with a real file, or real pixels, in place of each media description."""
    if isinstance(value, list):
        return [with_media(item, offline) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"size", "rotated"}:
        return _image(value, offline)
    if value.keys() == {"size", "fps", "stills"}:
        return _video(value, offline)
    return {key: with_media(item, offline) for key, item in value.items()}


def let_frames_through() -> None:
    """Make vLLM decode a video that was given as frames without sampling from it."""
    loader = find("VideoMediaIO", "multimodal.media", "multimodal.video")
    load_base64 = loader.load_base64

    def load(self: Any, media_type: str, data: str) -> Any:
        if media_type != _ALL_FRAMES:
            return load_base64(self, media_type, data)
        loaded = loader(self.image_io, num_frames=-1).load_bytes(base64.b64decode(data))
        video = getattr(loaded, "media", loaded)
        if isinstance(video, tuple) and "do_sample_frames" in video[1]:
            video[1]["do_sample_frames"] = False
        return loaded

    loader.load_base64 = load

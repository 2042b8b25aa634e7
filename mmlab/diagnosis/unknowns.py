"""What was not given, and what would happen under the other values that it could have."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mmlab.analysis.worst_case import costliest
from mmlab.core.finding import Finding, Severity
from mmlab.core.media import Image, Video
from mmlab.core.releases import RULE_CHANGES
from mmlab.core.request import user_turn
from mmlab.diagnosis.checks import faults_of
from mmlab.diagnosis.cures import with_fix
from mmlab.diagnosis.dating import date
from mmlab.diagnosis.video_cures import LONG_VIDEO, with_unknown_as
from mmlab.models.family import Family
from mmlab.simulate.media_checks import typed_markers, unreadable_images
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.startup import depends_on_transformers

_DTYPE_CODES = ("dtype-refused", "float16-overflow")
_EVERYDAY_SIZES = ((1080, 1080), (4032, 3024), (4096, 4096))
_VERBS = {"hang": "hang", "rejected": "be refused"}


class Alternative(NamedTuple):
    where: str  # "on a T4"
    seen: Simulation
    can_acquit: bool = False  # a fault that is absent here is no longer certain
    severity: Severity = "warning"  # of a fault that shows only here
    codes: tuple[str, ...] | None = None  # the only ones that it speaks to


def _gpus(seen: Simulation) -> Iterator[Alternative]:
    if not seen.server.known_gpu:
        seen = seen.without_memory  # these cards stand for their kind, whatever their size
        yield Alternative("on an H100 or H200", vary(seen, gpu="H100"), can_acquit=True)
        where = "on a GPU without bfloat16 (T4, V100)"
        yield Alternative(where, vary(seen, gpu="T4"), severity="note", codes=_DTYPE_CODES)


def _versions(seen: Simulation) -> Iterator[Alternative]:
    server = seen.server
    is_silent = server.release.without_window_pattern == "loses"  # a crash, the user would know of
    if not server.transformers and is_silent and depends_on_transformers(server):
        yield Alternative("with transformers 4.53.0 or 4.53.1", vary(seen, transformers="4.53.1"))
    if not server.deployment.vllm:
        yield from _releases(seen)


def _releases(seen: Simulation) -> Iterator[Alternative]:
    """Those that the log's wording leaves possible, where there is a log."""
    dating = date(seen.case.log)
    possible = [
        r for r in releases_for(seen.server.model) if not dating or dating.allows(r.version)
    ]
    names = [release.name for release in possible]
    if dating and dating.before and dating.having[-1] in names:
        where = f"on vLLM {dating.having[-1]}, which words the error as the log does,"
        yield Alternative(where, vary(seen, vllm=dating.having[-1]), can_acquit=True, codes=())
    if "0.9.2" in names and seen.server.family.key == "gemma3":
        pair = vary(
            seen, vllm="0.9.2", transformers=seen.server.deployment.transformers or "4.53.1"
        )
        where = "on vLLM 0.9.x with transformers 4.53.0 or 4.53.1"
        yield Alternative(where, pair, severity="note", codes=("attention-config",))
    # A hang takes a certain release and a large image at once.
    images = list(_images(seen)) if seen.case.request or seen.case.symptom == "hangs" else []
    base, image = (images[-1].seen, f" {images[-1].where}") if images else (seen, "")
    for name in names:
        if name in RULE_CHANGES:
            other = vary(base, vllm=name)
            if other.cause != "flag-refused":  # the flag tells that it is not this release
                yield Alternative(f"on vLLM {name}{image}", other, severity="note")


def _sized(image: Image, size: Image) -> Image:
    return image if image.known else replace(size, url=image.url)


def _largest(family: Family) -> Image:
    """The costliest image, in an everyday size where one costs as much."""
    size = costliest(family, "length", 160)
    everyday = _EVERYDAY_SIZES if family.has_formula else ()
    return Image(*max((*everyday, size), key=lambda each: family.cost(*each)[3]))


def _images(seen: Simulation) -> Iterator[Alternative]:
    request, model = seen.case.request, seen.server.model
    if not seen.limits.max_images or model.uncounted:
        return
    if request and all(image.known for image in request.images):
        return
    largest = _largest(seen.server.family)
    if request is None:
        yield Alternative(f"with a {largest} image", vary(seen, user_turn("Look.", largest)))
        return
    for size in (Image(64, 64), largest):
        sized = request.map_images(lambda image, size=size: _sized(image, size))  # type: ignore[misc]
        yield Alternative(f"if the image is {size}", vary(seen, sized), size is not largest)


def _videos(seen: Simulation) -> Iterator[Alternative]:
    if all(video.known for video in seen.request.videos):
        return
    short = vary(seen, with_unknown_as(seen.request, Video(160, 90, 4, 2.0)))
    yield Alternative("with a very short video", short, can_acquit=True)
    long = vary(seen, with_unknown_as(seen.request, LONG_VIDEO))
    yield Alternative("with 10 minutes of 1080p", long, severity="note")


def weighed_findings(seen: Simulation) -> list[Finding]:
    """The faults with their fixes, each with both sides where it turns on what was not given."""
    faults = faults_of(seen)
    findings = {code: with_fix(found, seen) for code, found in faults.items()}
    for where, other, can_acquit, severity, codes in (
        *_gpus(seen),
        *_images(seen),
        *_videos(seen),
        *_versions(seen),
    ):
        # Memory is judged once, for the GPU and the release that were given.
        there = faults_of(other.without_memory) | {
            c: faults[c] for c in MEMORY_CODES if c in faults
        }
        for code in faults.keys() - there.keys() if can_acquit else ():
            message = (
                f"{findings[code].message} That rests on an assumption: {where} it does not happen."
            )
            findings[code] = replace(findings[code], severity="warning", message=message)
        for code, found in there.items():
            is_its_matter = codes is None or code in codes
            if found.severity == "error" and code not in findings and is_its_matter:
                message = f"Would {_VERBS.get(found.outcome, 'fail')} {where}. {found.message}"
                findings[code] = replace(
                    with_fix(found, other), message=message, severity=severity, hypothetical=True
                )
    return [*findings.values(), *typed_markers(seen), *unreadable_images(seen.case.request)]

"""A deployment resolved: its model, release and GPU, and what had to be assumed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from packaging.version import Version

from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import NotCovered
from mmlab.core.gpus import DEFAULT_GPU, Gpu, find_gpu
from mmlab.core.media import Image
from mmlab.core.releases import RELEASES, Release, find_release, parse_version
from mmlab.core.request import Request
from mmlab.core.result import Basis
from mmlab.models.family import Family
from mmlab.models.model import Model
from mmlab.models.registry import find_model

ASSUMED_SIZE = (896, 896)


@dataclass(frozen=True)
class Server:
    deployment: Deployment
    model: Model
    release: Release
    release_notes: tuple[str, ...]

    def but(self, **changes: Any) -> "Server":
        """The same model under a changed deployment."""
        return _server(self.deployment.changed(**changes), self.model)

    @cached_property
    def transformers(self) -> Version | None:
        given = self.deployment.transformers
        return parse_version(given, "transformers") if given else None

    @cached_property
    def family(self) -> Family:
        """The family with the server's processor settings."""
        transformers = self.transformers or Version(self.release.transformers)
        versioned = self.model.family.for_versions(self.release, transformers)
        return versioned.configured(self.deployment.mm_processor_kwargs)

    def family_for(self, request: Request) -> Family:
        """The family with the server's processor settings, and then the request's."""
        return self.family.for_request(request.processor_kwargs, self.release)

    @cached_property
    def known_gpu(self) -> Gpu | None:
        return find_gpu(self.deployment.gpu or "")

    @property
    def gpu(self) -> Gpu:
        return self.known_gpu or DEFAULT_GPU

    def as_received(self, image: Image) -> Image:
        """The image at the size that this release gives its processor."""
        if not image.known:
            return replace(image, width=ASSUMED_SIZE[0], height=ASSUMED_SIZE[1])
        return image.upright() if self.release.applies_exif_rotation else image

    def image_notes(self, images: Sequence[Image]) -> list[str]:
        notes = []
        if not all(image.known for image in images):
            notes.append("An image of unknown size is taken to be {}×{}.".format(*ASSUMED_SIZE))
        if any(image.rotated for image in images):
            verb = "applies" if self.release.applies_exif_rotation else "ignores"
            notes.append(f"vLLM {self.release.name} {verb} an image's EXIF rotation.")
        return notes

    def basis(self, *assumptions: str) -> Basis:
        ignored = self.family.unknown_settings(self.deployment.mm_processor_kwargs)
        notes = [f"mmlab does not know the processor setting {name}." for name in ignored]
        if self.model.known_as != self.model.name:
            notes.append(f"The model is taken to be {self.model.known_as}, by its served name.")
        versions = [f"vLLM {self.deployment.vllm or self.release.name}"]
        if self.transformers:
            versions.append(f"transformers {self.transformers}")
        everything = (*self.release_notes, *notes, *self.family.notes(), *assumptions)
        how: Any = "measured" if self.family.own_tokenizer() else "calculated"
        return Basis(how, self.model.name, tuple(versions), tuple(dict.fromkeys(everything)))


def releases_for(model: Model) -> list[Release]:
    """Every release on which mmlab can follow this model."""
    family = model.family
    return [each for each in RELEASES if not family.has_formula or family.key in each.families]


def _server(deployment: Deployment, model: Model) -> Server:
    release, notes = find_release(deployment.vllm)
    if model.family.has_formula and model.family.key not in release.families:
        raise NotCovered(
            f"vLLM {release.name} does not know {model.family.title}. "
            f"Use {releases_for(model)[0].name} or later."
        )
    if deployment.model != model.name:
        deployment = replace(deployment, model=model.name)
    return Server(deployment, model, release, notes)


def resolve(case: Case, download: bool = False) -> Server:
    deployment = case.deployment
    served = deployment.other_flags.get("served_model_name") or ""
    served_as = str(served[0] if isinstance(served, list) else served)
    model = find_model(deployment.model, download, served_as, case.trust_remote_code)
    return _server(deployment, model)

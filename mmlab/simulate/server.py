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
from mmlab.core.messages import say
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
        """Return the same model under a changed deployment."""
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
        """Return the family with the server's processor settings, and then the request's."""
        return self.family.for_request(request.processor_kwargs, self.release)

    @cached_property
    def known_gpu(self) -> Gpu | None:
        return find_gpu(self.deployment.gpu or "")

    @property
    def gpu(self) -> Gpu:
        return self.known_gpu or DEFAULT_GPU

    def as_received(self, image: Image) -> Image:
        """Return the image at the size that this release gives its processor."""
        if not image.known:
            return replace(image, width=ASSUMED_SIZE[0], height=ASSUMED_SIZE[1])
        return image.upright() if self.release.applies_exif_rotation else image

    def image_notes(self, images: Sequence[Image]) -> list[str]:
        notes: list[str] = []
        if not all(image.known for image in images):
            width, height = ASSUMED_SIZE
            notes.append(say("simulate.image-size-assumed", width=width, height=height))
        if any(image.rotated for image in images):
            if self.release.applies_exif_rotation:
                notes.append(say("simulate.exif-applied", release=self.release.name))
            else:
                notes.append(say("simulate.exif-ignored", release=self.release.name))
        return notes

    def basis(self, *assumptions: str) -> Basis:
        """Return how a result for this server is known, with these assumptions beside its own."""
        ignored = self.family.unknown_settings(self.deployment.mm_processor_kwargs)
        notes = [say("simulate.unknown-setting", name=name) for name in ignored]
        if self.model.known_as != self.model.name:
            notes.append(say("simulate.known-by-served-name", model=self.model.known_as))
        versions = [say("simulate.vllm-version", version=self.deployment.vllm or self.release.name)]
        if self.transformers:
            versions.append(say("simulate.transformers-version", version=str(self.transformers)))
        return Basis(
            "measured" if self.family.own_tokenizer() else "calculated",
            self.model.name,
            tuple(versions),
            tuple(dict.fromkeys((*self.release_notes, *notes, *self.family.notes(), *assumptions))),
        )


def releases_for(model: Model) -> list[Release]:
    """Return every release on which mmlab can follow this model."""
    family = model.family
    return [
        release for release in RELEASES if not family.has_formula or family.key in release.families
    ]


def _server(deployment: Deployment, model: Model) -> Server:
    release, notes = find_release(deployment.vllm)
    if model.family.has_formula and model.family.key not in release.families:
        family, first = model.family.title, releases_for(model)[0].name
        raise NotCovered(
            say("simulate.release-lacks-family", release=release.name, family=family, first=first)
        )
    if deployment.model != model.name:
        deployment = replace(deployment, model=model.name)
    return Server(deployment, model, release, notes)


def resolve(case: Case, download: bool = False) -> Server:
    """Find the case's model and release."""
    deployment = case.deployment
    served = deployment.other_flags.get("served_model_name") or ""
    served_as = str(served[0] if isinstance(served, list) else served)
    model = find_model(deployment.model, download, served_as, case.trust_remote_code)
    return _server(deployment, model)

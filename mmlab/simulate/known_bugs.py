"""The confirmed upstream bugs in facts/known_bugs.toml, and whether their conditions hold."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from packaging.version import Version

from mmlab.core.behaviour import Limits
from mmlab.core.facts import read_facts
from mmlab.core.finding import Change, Finding, Outcome, Severity, finding
from mmlab.core.flags import read_value
from mmlab.core.media import Cost
from mmlab.core.messages import Text, fixed, say
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.simulate.server import Server

KNOWN_BUG = "known bug"  # the `how` of these findings


class KnownBug(NamedTuple):
    """An entry of facts/known_bugs.toml. docs/known-bugs.md explains the fields."""

    source: str
    first: str
    symptom: str
    when: Mapping[str, Any]
    fixed: str = ""
    families: Sequence[str] = ()
    unless: Mapping[str, Any] | None = None
    error_when: Mapping[str, Any] | None = None
    code: str = "known-bug"
    severity: Severity = "error"
    outcome: Outcome = "ok"
    workaround: str = ""
    flags: Mapping[str, Any] | None = None
    reproduced: str = ""


@dataclass
class Conditions:
    """What an entry can ask about a case. Each property's name is a key of its `when`."""

    server: Server
    limits: Limits
    request: Request | None  # None where only the server is judged
    costs: Sequence[Cost]
    gaps: Sequence[int]

    @property
    def model(self) -> str:
        return self.server.model.known_as.rstrip("/")

    @property
    def model_type(self) -> str:
        return str(self.server.model.config.get("model_type"))

    @property
    def release(self) -> str:
        return self.server.release.name

    @property
    def runs_v0(self) -> bool:
        return self.limits.runs_v0

    @property
    def prompt_tokens(self) -> int:
        return sum(self.gaps) + sum(cost.length for cost in self.costs)

    @property
    def has_images(self) -> bool:
        """Whether the request has an image or a video. Without a request, whether one may."""
        if not self.limits.max_images:
            return False
        return self.request is None or bool(self.request.images or self.request.videos)

    @property
    def has_rotated_image(self) -> bool:
        return bool(self.request and any(image.rotated for image in self.request.images))

    @property
    def has_bidirectional_images(self) -> bool:
        """Whether the model was trained to let an image's tokens attend to later ones."""
        layers = self.server.family.layer_kinds(self.server.model.full_text_config)
        return any(layer.images_both_ways for layer in layers)

    @property
    def changes_processor_settings(self) -> bool:
        return bool(self.request and self.server.family_for(self.request) != self.server.family)

    @property
    def image_embeddings(self) -> int:
        """The embeddings of the costliest image."""
        image = self.costliest_image()
        return image.embeddings if image else 0

    @property
    def exceeds_max_soft_tokens(self) -> bool:
        family = self.server.family_for(self.request) if self.request else self.server.family
        return self.image_embeddings > getattr(family, "max_soft_tokens", math.inf)

    @property
    def gap_between_media_over_cache(self) -> float:
        """The fewest tokens between two media that fit the encoder cache alone but not together."""
        cache, charges = self.limits.cache, map(self.limits.charge, self.costs)
        gaps = (
            gap
            for pair, gap in zip(pairwise(charges), self.gaps[1:], strict=False)
            if max(pair) <= cache < sum(pair)
        )
        return min(gaps, default=math.inf)

    def costliest_image(self) -> Cost | None:
        images = (cost for cost in self.costs if cost.modality == "image")
        return max(images, key=lambda cost: cost.embeddings, default=None)

    def _value(self, name: str) -> Any:
        if not name.startswith("--"):
            return getattr(self, name)
        return read_value(self.server.deployment.flags().get(name[2:].replace("-", "_")))

    def hold(self, wanted: Mapping[str, Any]) -> bool:
        return all(_matches(self._value(name), value) for name, value in wanted.items())


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, str):
        return bool(re.search(wanted, str(value), re.IGNORECASE))
    if isinstance(wanted, Mapping):
        is_number = isinstance(value, (int, float))
        return is_number and wanted.get("over", -math.inf) < value < wanted.get("under", math.inf)
    return bool(value == wanted)


def known_bugs() -> dict[str, KnownBug]:
    return {name: KnownBug(**entry) for name, entry in read_facts("known_bugs.toml").items()}


@cache
def _bugs_in(release: Release, family: str) -> tuple[KnownBug, ...]:
    return tuple(
        bug
        for bug in known_bugs().values()
        if (not bug.families or family in bug.families)
        and Version(bug.first) <= release.version
        and (not bug.fixed or release.version < Version(bug.fixed))
    )


def _changes(bug: KnownBug) -> list[Change]:
    """Return the fixes that the calculation can try. Each one's text names the other way too."""
    upgrade = say("fix.upgrade", release=bug.fixed) if bug.fixed else None
    workaround = fixed(bug.workaround) if bug.workaround else None

    def either(first: Text, second: Text | None) -> Text:
        return say("upstream.either", first=first, second=second) if second else first

    changes = []
    if workaround and bug.flags:
        changes.append(Change(either(workaround, upgrade), dict(bug.flags)))
    if upgrade:
        flags = {"vllm": bug.fixed, "transformers": None}
        changes.append(Change(either(upgrade, workaround), flags))
    return changes


def _finding(bug: KnownBug, conditions: Conditions) -> Finding:
    image = conditions.costliest_image()
    slots = {"image": image.label, "embeddings": image.embeddings} if image else {}
    symptom = Text(bug.symptom, **{n: v for n, v in slots.items() if f"{{{n}}}" in bug.symptom})
    if bug.fixed:
        message = say("upstream.bug", first=bug.first, fixed=bug.fixed, symptom=symptom)
    else:
        message = say("upstream.open-bug", first=bug.first, symptom=symptom)
    if bug.reproduced:
        evidence = say("upstream.reproduced", where=fixed(bug.reproduced), link=fixed(bug.source))
    else:
        evidence = say("upstream.not-reproduced", link=fixed(bug.source))
    severity = "error" if bug.error_when and conditions.hold(bug.error_when) else bug.severity
    changes = _changes(bug)
    details: dict[str, Any] = {"evidence": evidence, "how": KNOWN_BUG, "source": bug.source}
    if changes or bug.workaround:
        details["fix"] = say(
            "fix.first", step=changes[0].text if changes else fixed(bug.workaround)
        )
    if severity == "error":
        details["outcome"] = bug.outcome
    return finding(bug.code, message, severity, changes=tuple(changes), **details)


def check_known_bugs(conditions: Conditions) -> Iterator[Finding]:
    """Yield a finding for each known bug of this release and model whose conditions hold."""
    for bug in _bugs_in(conditions.server.release, conditions.server.family.key):
        if conditions.hold(bug.when) and not (bug.unless and conditions.hold(bug.unless)):
            yield _finding(bug, conditions)

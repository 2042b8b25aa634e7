"""The one finding that a report is about, with a case that shows it and the nearest that passes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.worst_case import costliest
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding, Passing
from mmlab.core.media import Image, Medium, Video
from mmlab.core.request import Request, user_turn
from mmlab.diagnosis.checks import faults_of
from mmlab.diagnosis.cures import with_fix
from mmlab.reports.no_gpu_script import harness_data
from mmlab.simulate.simulate import simulate
from mmlab.simulate.simulation import Simulation

WRONG_OUTPUT = ("float16-overflow", "attention-config", "token-drift", "bos-missing", "bos-doubled")
_BY_MEMORY = ("kv-cache-too-small", "out-of-memory")
_QUESTION = "Describe this image."
_PHOTO = Image(640, 480)
_LONGEST_EXAMPLE = 2**15  # tokens


@dataclass(frozen=True)
class Attempt:
    """A request to a deployment, as a script sends it."""

    request: Request
    deployment: Deployment
    batch: int | None = None  # max_num_batched_tokens, as the server settles it


@dataclass(frozen=True)
class Reproduction:
    finding: Finding | None
    given: Deployment  # the user's own
    failing: Attempt | None = None  # None where no model is named
    control: Attempt | None = None
    is_example: bool = False  # the failing case is mmlab's, since the user's lacks something
    is_shown: bool = False  # the calculation finds the finding in the failing case
    takes_images: bool = True
    harness: dict[str, Any] | None = None  # the data of the script that needs no GPU


def _as_file(medium: Medium) -> Medium:
    """A script sends a server each video as a file, from which vLLM then samples."""
    if isinstance(medium, Video) and medium.known:
        return replace(medium, fps=medium.fps or 2.0, stills=False)
    return medium


def _observe(request: Request, deployment: Deployment, model: str) -> Simulation:
    if request.messages:
        request = request.map_media(_as_file)
    return simulate(Case(request, replace(deployment, model=model), tokenizer="outline"))


def _examples(seen: Simulation) -> Iterator[Request]:
    model, limits = seen.server.model, seen.limits
    if model.takes_images and not model.uncounted:
        yield user_turn(_QUESTION, _PHOTO)
        yield user_turn(_QUESTION, Image(*costliest(seen.server.family, "length", 160)))
        if limits.max_images < 16:
            yield user_turn(_QUESTION, *[_PHOTO] * (limits.max_images + 1))
    yield user_turn("Hello")
    if limits.max_model_len <= _LONGEST_EXAMPLE:
        yield user_turn("word " * 2 * limits.max_model_len)


def _other_cases(finding: Finding, seen: Simulation, given: Deployment) -> Iterator[Passing]:
    """For a finding that rests on a log, or on a GPU, release or image that was not given."""
    requests, deployments = [seen.request], [given]
    if passing := finding.passing:
        requests.append(passing.request)
        machine = {name: getattr(passing.deployment, name) for name in ("vllm", "gpu")}
        deployments.append(replace(given, **machine))
    if finding.code == "attention-config" and not given.transformers:
        deployments.append(replace(given, transformers="4.53.1"))
    if finding.code == "newline-merge":
        deployments.append(replace(given, content_format="string"))
    for request in (*requests, *_examples(seen)):
        for deployment in deployments:
            yield Passing(request, deployment)


def _showing(finding: Finding, seen: Simulation, given: Deployment) -> Simulation | None:
    if finding.code in faults_of(seen):
        return seen
    for case in _other_cases(finding, seen, given) if finding.code != "unknown-error" else ():
        with suppress(MmlabError):
            other = _observe(case.request, case.deployment, seen.server.model.name)
            if finding.code in faults_of(other):
                return other
    return None


def _harness_sees(finding: Finding, showing: Simulation | None) -> bool:
    """It sees what stops a request, and the ids, dtype and attention that the model would get."""
    if showing is None or finding.code in _BY_MEMORY:
        return False
    return finding.code in WRONG_OUTPUT or finding.code == showing.cause


def _attempt(seen: Simulation, public_model: str) -> Attempt:
    request = (seen.case.request or seen.request).map_images(seen.server.as_received)
    return Attempt(request, replace(seen.server.deployment, model=public_model), seen.limits.batch)


def reproduction_of(found: Diagnosis, model: str) -> Reproduction:
    """`found` is public already, so what is checked here is what a maintainer gets.

    `model` is where its files are: its public name, or a folder that has none.
    """
    finding = next((each for each in found.findings if each.severity != "note"), None)
    given, request = found.deployment, found.request or user_turn("Hello")
    if not given.model:
        return Reproduction(finding, given)
    try:
        seen = _observe(request, given, model)
    except MmlabError:  # a release or a model that mmlab cannot follow
        return Reproduction(finding, given, Attempt(request, given), is_example=not found.request)
    showing = _showing(finding, seen, given) if finding else None
    observed = {"request": showing or seen}
    if finding and showing:
        cured = with_fix(replace(finding, passing=None), showing)
        # A control that needs a file of its own, such as a template, could not be run.
        if cured.passing and cured.passing.deployment.other_flags.get("chat_template") is None:
            changed = cured.passing.request
            if changed == showing.request:  # which lacks the parts that mmlab does not follow
                changed = showing.case.request or changed
            observed["control"] = _observe(changed, cured.passing.deployment, model)
            finding = replace(finding, fix=cured.fix)
    attempts = {name: _attempt(each, given.model) for name, each in observed.items()}
    harness = None
    if seen.server.model.config and (not finding or _harness_sees(finding, showing)):
        with suppress(MmlabError):  # it takes no audio, and no very long video
            harness = harness_data(finding, observed, given.model)
    return Reproduction(
        finding=finding and replace(finding, passing=None),
        given=given,
        failing=attempts["request"],
        control=attempts.get("control"),
        is_example=not found.request or observed["request"] is not seen,
        is_shown=showing is not None,
        takes_images=seen.server.model.takes_images,
        harness=harness,
    )

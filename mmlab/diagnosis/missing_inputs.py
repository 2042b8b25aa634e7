"""What would happen under the other values of an input that was not given.

Without a GPU, a release or an image's size, the calculation assumes one. A fault that another value
would remove is then only a warning, and a fault that another value would bring is hypothetical.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from mmlab.core.finding import NOT_CHECKED, Finding, Severity
from mmlab.core.flags import long_flag
from mmlab.core.media import Image, Video
from mmlab.core.messages import Text, say
from mmlab.core.releases import RULE_CHANGES
from mmlab.core.request import user_turn
from mmlab.core.search import smallest_that_works
from mmlab.diagnosis.fixes import DTYPE_CODES
from mmlab.diagnosis.image_sizes import largest_image
from mmlab.diagnosis.log_dating import date_log
from mmlab.diagnosis.video_fixes import LONG_VIDEO
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import vary, with_request
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.startup import depends_on_transformers

_SMALL_IMAGE, _ORDINARY_IMAGE, _SHORT_VIDEO = Image(64, 64), Image(640, 480), Video(160, 90, 4, 2.0)
_PROMPT_CODES = ("newline-merge", "content-dropped", "marker-missing", "template-missing")
# For each limit, the faults that too small a value causes.
_LIMIT_FAULTS = {
    "max_num_batched_tokens": {"encoder-hang", "encoder-rejected", "item-over-batch"},
    "encoder_cache_size": {"encoder-hang", "encoder-rejected"},
    "max_model_len": {"context-overflow"},
}
_USUAL_LIMITS = range(1024, 131_073)

Weighed = tuple[Finding, Simulation]  # a finding, and the simulation in which it shows


class _Alternative(NamedTuple):
    where: Text  # as in "on a T4"
    simulation: Simulation
    weakens: bool = False  # an error that is absent here becomes a warning
    severity: Severity = "warning"  # of a fault that shows only here
    codes: Collection[str] | None = None  # if given, the only faults that it may add


def _other_images(simulation: Simulation) -> Iterator[_Alternative]:
    """Yield other sizes for the request's images of unknown size, the largest last."""
    request = simulation.case.request
    if not simulation.limits.max_images or simulation.server.model.uncounted:
        return
    if request and all(image.known for image in request.images):
        return
    largest = largest_image(simulation.server.family)
    if request:
        for size in (_SMALL_IMAGE, largest):
            sized = vary(simulation, request.with_unknown_as(size))
            where = say("missing.if-image-is", size=str(size))
            yield _Alternative(where, sized, weakens=size is _SMALL_IMAGE)
        return
    # Any server may reject too large an image. It should not hang, or fail on an ordinary one.
    for size in (_ORDINARY_IMAGE, largest):
        sized = with_request(simulation, user_turn("Look.", size))
        is_fault = size is _ORDINARY_IMAGE or sized.outcome == "hang"
        where = say("missing.with-image", size=str(size))
        yield _Alternative(where, sized, severity="warning" if is_fault else "note")


def _alternatives(simulation: Simulation) -> Iterator[_Alternative]:
    """Yield the alternatives that can change the verdict."""
    server = simulation.server
    if not server.known_gpu and simulation.errors:
        yield _Alternative(say("missing.on-h100"), vary(simulation, gpu="H100"), weakens=True)
    yield from _other_images(simulation)
    if not all(video.known for video in simulation.request.videos):
        short = vary(simulation, simulation.request.with_unknown_as(_SHORT_VIDEO))
        yield _Alternative(say("missing.with-short-video"), short, weakens=True)
    fails_silently = server.release.without_window_pattern == "loses"
    if not server.transformers and fails_silently and depends_on_transformers(server):
        broken = vary(simulation, transformers="4.53.1")
        yield _Alternative(say("missing.with-broken-transformers"), broken)
    dating = None if server.deployment.vllm else date_log(simulation.case.log)
    if dating and dating.before:
        release = dating.having[-1]
        if release in (known.name for known in releases_for(server.model)):
            where = say("missing.on-release-of-log", release=release)
            yield _Alternative(where, vary(simulation, vllm=release), weakens=True, codes=())


def _other_releases(simulation: Simulation) -> Iterator[_Alternative]:
    """Yield each release at which a rule changed, unless the log's wording rules it out."""
    case, server = simulation.case, simulation.server
    dating = date_log(case.log)
    names = [
        release.name
        for release in releases_for(server.model)
        if not dating or dating.allows(release.version)
    ]
    if "0.9.2" in names and server.family.key == "gemma3":
        broken = vary(
            simulation, vllm="0.9.2", transformers=server.deployment.transformers or "4.53.1"
        )
        where = say("missing.on-broken-pair")
        yield _Alternative(where, broken, severity="note", codes=("attention-config",))
    # A hang takes a certain release and a large image together.
    images = list(_other_images(simulation)) if case.request or case.symptom == "hangs" else []
    for name in names:
        if name not in RULE_CHANGES:
            continue
        other = vary(images[-1].simulation if images else simulation, vllm=name)
        where = say("missing.on-release", release=name)
        if images:
            where = say("missing.both", first=where, second=images[-1].where)
        # A flag or a version that this release refuses shows that it is not the user's.
        if other.codes.isdisjoint(("flag-refused", "version-mismatch")):
            yield _Alternative(where, other, severity="note")


def _note_alternatives(simulation: Simulation) -> Iterator[_Alternative]:
    """Yield the alternatives that are only worth a note."""
    if not simulation.server.known_gpu:
        on_t4 = vary(simulation, gpu="T4")
        yield _Alternative(say("missing.on-t4"), on_t4, severity="note", codes=DTYPE_CODES)
    if not all(video.known for video in simulation.request.videos):
        long = vary(simulation, simulation.request.with_unknown_as(LONG_VIDEO))
        yield _Alternative(say("missing.with-long-video"), long, severity="note")
    if not simulation.server.deployment.vllm:
        yield from _other_releases(simulation)


def prompt_faults_of_any_text(simulation: Simulation) -> list[Weighed]:
    """Return the faults that a plain question would meet, for text that is only counted."""
    media = simulation.request.media[:1]
    question = with_request(simulation, user_turn("What is this?", *media))
    return [(error, question) for error in question.errors if error.code in _PROMPT_CODES]


def _weakened(finding: Finding, alternative: _Alternative) -> Finding:
    """Return the error as a warning if it does not happen in the alternative."""
    is_fault = finding.severity == "error" and finding.code not in MEMORY_CODES
    if not is_fault or finding.code in alternative.simulation.codes:
        return finding
    message = say("missing.not-there", finding=finding.message, where=alternative.where)
    return replace(finding, severity="warning", message=message)


def _hypothetical(error: Finding, alternative: _Alternative) -> Finding:
    values = {"where": alternative.where, "finding": error.message}
    if error.outcome == "hang":
        message = say("missing.would-hang", **values)
    elif error.outcome == "rejected":
        message = say("missing.would-be-rejected", **values)
    else:
        message = say("missing.would-fail", **values)
    return replace(error, message=message, severity=alternative.severity, hypothetical=True)


def _with_unknown_limit(weighed: list[Weighed], simulation: Simulation, name: str) -> list[Weighed]:
    """For a limit whose value the paste does not hold, say under which value its fault holds."""

    def fault_at(value: int) -> Finding | None:
        findings = vary(simulation, None, **{name: value}).findings
        return next((finding for finding in findings if finding.code in _LIMIT_FAULTS[name]), None)

    fault = fault_at(_USUAL_LIMITS[0])
    enough = smallest_that_works(_USUAL_LIMITS, lambda value: fault_at(value) is None)
    if fault is None or enough is None:  # the value makes no difference
        return weighed
    fault = next((finding for finding, _ in weighed if finding.code == fault.code), fault)
    values = {"flag": long_flag(name), "enough": enough}
    variable = simulation.case.reading.unknown_flags[name]
    warning = replace(
        fault,
        severity="warning",
        message=say("missing.holds-under", finding=fault.message, variable=variable, **values),
        fix=say("missing.make-sure", **values),
    )
    others = [pair for pair in weighed if pair[0].code != fault.code]
    return [*others, (warning, vary(simulation, None, **{name: enough}))]


def weigh_findings(simulation: Simulation, with_notes: bool) -> list[Weighed]:
    """Return the simulation's findings, weighed by what the inputs leave open."""
    weighed = [(finding, simulation) for finding in simulation.findings]
    if simulation.case.gaps is not None:
        weighed += prompt_faults_of_any_text(simulation)

    # Memory is judged once, for the GPU and the release that were given.
    base = simulation.without_memory
    alternatives = list(_alternatives(base))
    if with_notes:
        alternatives += _note_alternatives(base)
    for alternative in alternatives:
        if alternative.weakens:
            weighed = [
                (_weakened(finding, alternative) if shown_in is simulation else finding, shown_in)
                for finding, shown_in in weighed
            ]
        known = {finding.code for finding, _ in weighed} | {NOT_CHECKED}
        for error in alternative.simulation.errors:
            may_add = alternative.codes is None or error.code in alternative.codes
            if may_add and error.code not in known:
                known.add(error.code)
                weighed.append((_hypothetical(error, alternative), alternative.simulation))

    for name in simulation.case.reading.unknown_flags:
        if name in _LIMIT_FAULTS and simulation.case.request:
            weighed = _with_unknown_limit(weighed, simulation, name)
    return weighed

"""The one way from a case to an observation."""

from dataclasses import replace
from typing import Any

from mmlab.core.case import Case, spread
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import finding, not_checked
from mmlab.core.media import Medium
from mmlab.core.progress import Report, silent
from mmlab.core.request import Request, user_turn
from mmlab.simulate import recorded
from mmlab.simulate.calculate import calculate
from mmlab.simulate.clips import count_clips, needs_files
from mmlab.simulate.inside import with_inside
from mmlab.simulate.memory.verdict import MemoryCheck, check_memory
from mmlab.simulate.server import Server, resolve
from mmlab.simulate.simulation import Simulation, Startup
from mmlab.simulate.startup import start


def _start(case: Case, server: Server, earlier: MemoryCheck) -> Startup:
    startup, memory = start(server), earlier
    if earlier.is_wanted:
        memory = check_memory(
            case, server, startup.limits, startup.items, startup.dtype, earlier.log
        )
    return replace(startup, memory=memory)


def simulate(
    case: Case, *, real: bool = False, download: bool = False, report: Report = silent
) -> Simulation:
    """What vLLM does with a case.

    A formula answers where the model has one. For any other model its processor does, with what
    an earlier real run recorded. With `real`, the release itself runs too, and gives `.measured`.
    `download` fetches the model's own tokenizer even where a formula could do without.
    """
    server = resolve(case, download or real)
    if case.request and case.request.clips and not (server.family.video or server.model.folder):
        server = resolve(case, download=needs_files(case.request, server))
    seen = with_inside(calculate(case, server, _start(case, server, MemoryCheck())))
    if real:
        from mmlab.real.run import run_real

        return run_real(seen, report)
    return _with_recording(seen)


def restart(seen: Simulation, **flags: Any) -> Startup:
    """Only the start under other flags, which is quicker than `vary`."""
    return _start(seen.case, seen.server.but(**flags), seen.startup.memory)


def vary(seen: Simulation, request: Request | None = None, **flags: Any) -> Simulation:
    """The same model with another request, or under other flags or versions."""
    server = seen.server.but(**flags) if flags else seen.server
    startup = _start(seen.case, server, seen.startup.memory) if flags else seen.startup
    case = replace(seen.case, request=request) if request else seen.case
    return _with_recording(calculate(case, server, startup))


def with_counted_text(seen: Simulation, gaps: tuple[int, ...] | None = None) -> Simulation:
    """The same with its text only counted. That skips the tokenizer, so it is quick to vary."""
    case = replace(seen.case, request=seen.request, gaps=gaps or seen.gaps)
    return calculate(case, seen.server, seen.startup)


def with_lone_medium(seen: Simulation, medium: Medium, text_tokens: int) -> Simulation:
    """The same server and processor settings, for one image or clip and some text."""
    request = user_turn(medium, mm_processor_kwargs=seen.request.processor_kwargs)
    case = replace(seen.case, request=request, gaps=spread(text_tokens, 1))
    return calculate(case, seen.server, seen.startup)


def require_counts(seen: Simulation) -> Simulation:
    """For results that are nothing without the images' token counts."""
    model = seen.server.model
    if model.uncounted:
        raise NotCovered(f"mmlab cannot count this model's image tokens, since {model.uncounted}")
    if seen.request.images and not model.takes_images:
        raise MmlabError(f"{model.name} takes no images. Choose a model that does.")
    for clip in count_clips(seen.request, seen.server):
        if clip.uncounted:
            modality = clip.cost.modality
            raise NotCovered(f"mmlab cannot count {modality} for {model.name}: {clip.uncounted}")
    return seen


def _with_recording(seen: Simulation) -> Simulation:
    """Without a formula, vLLM's own handling of a prompt is known only from a real run."""
    server = seen.server
    if server.family.has_formula or seen.case.gaps is not None:
        return seen
    run = recorded.recall(server, recorded.request_question(server, seen.request))
    if run is None:
        if server.model.uncounted:
            return seen
        what = (
            f"what only vLLM {server.release.name} knows of this model: whether it loads it, how "
            "it places its images, and its profiler's largest item."
        )
        advice = "Run `mmlab verify` with the same arguments. It needs no GPU or weights."
        return replace(seen, findings=(*seen.findings, not_checked(what, fix=advice)))
    findings = seen.findings
    if run["outcome"] != seen.outcome:  # the real release is right
        findings = tuple(each for each in findings if each.outcome == "ok")
        if run["outcome"] != "ok":
            findings = (recorded.real_finding(server, run["outcome"], run["error"]), *findings)
    if run["equals_processor"] is False:
        message = "Real vLLM gives the model other ids than its own processor does."
        findings += (finding("token-drift", message, "warning", how="real vLLM"),)
    trace = seen.trace and replace(seen.trace, checked=bool(run["equals_processor"]))
    return replace(seen, findings=findings, trace=trace)

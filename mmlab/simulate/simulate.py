"""The one way from a case to a simulation, and from a simulation to a variation of it."""

from dataclasses import replace
from typing import Any

from mmlab.core.case import Case, spread
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import finding, not_checked
from mmlab.core.limits import TRACED_TOKENS
from mmlab.core.media import Medium
from mmlab.core.messages import say
from mmlab.core.request import Request, user_turn
from mmlab.simulate import recorded
from mmlab.simulate.calculate import calculate
from mmlab.simulate.clips import count_clips, needs_files
from mmlab.simulate.command.checks import check_command
from mmlab.simulate.memory.verdict import MemoryCheck, check_memory
from mmlab.simulate.server import Server, resolve
from mmlab.simulate.simulation import Simulation, Startup
from mmlab.simulate.startup import start
from mmlab.simulate.trace import with_inside

# A search varies one case hundreds of times, so a variation spells out few image tokens.
_VARIED_IMAGE_TOKENS = 4096


def _start(case: Case, server: Server, earlier: MemoryCheck) -> Startup:
    startup, memory = start(server), earlier
    if earlier.is_wanted:
        memory = check_memory(
            case, server, startup.limits, startup.items, startup.dtype, earlier.log
        )
    return replace(startup, memory=memory)


def simulate(
    case: Case, *, download: bool = False, image_tokens: float = TRACED_TOKENS
) -> Simulation:
    """Calculate what vLLM does with a case.

    A formula answers if the model has one. For any other model its processor does, together with
    what an earlier real run recorded. `download` fetches the model's own tokenizer even if a
    formula can do without it. Images of over `image_tokens` in all are counted but not traced.
    """
    case = check_command(case)
    server = resolve(case, download)
    if case.request and case.request.clips and not (server.family.video or server.model.folder):
        server = resolve(case, download=needs_files(case.request, server))
    simulation = calculate(case, server, _start(case, server, MemoryCheck()), image_tokens)
    return _with_recording(with_inside(simulation) if simulation.has_whole_trace else simulation)


def restart(simulation: Simulation, **flags: Any) -> Startup:
    """Return only the start-up under other flags, which is quicker than `vary`."""
    return _start(simulation.case, simulation.server.but(**flags), simulation.startup.memory)


def vary(simulation: Simulation, request: Request | None = None, **flags: Any) -> Simulation:
    """Simulate the same model with another request, or under other flags or versions."""
    case, server, startup = simulation.case, simulation.server, simulation.startup
    if flags:
        server = server.but(**flags)
        startup = _start(case, server, startup.memory)
    if request:
        case = replace(case, request=request)
    return _with_recording(calculate(case, server, startup, _VARIED_IMAGE_TOKENS))


def with_request(simulation: Simulation, request: Request) -> Simulation:
    """Simulate another request on the same server, with its own text and not a count of it."""
    case = replace(simulation.case, request=request, gaps=None)
    return _with_recording(calculate(case, simulation.server, simulation.startup, image_tokens=0))


def with_counted_text(simulation: Simulation, gaps: tuple[int, ...] | None = None) -> Simulation:
    """Simulate the same with its text only counted. That skips the tokenizer, so it is quick."""
    case = replace(simulation.case, request=simulation.request, gaps=gaps or simulation.gaps)
    return _with_recording(calculate(case, simulation.server, simulation.startup))


def with_lone_medium(simulation: Simulation, medium: Medium, text_tokens: int) -> Simulation:
    """Simulate one image or clip and some text, with the same server and processor settings."""
    request = user_turn(medium, mm_processor_kwargs=simulation.request.processor_kwargs)
    case = replace(simulation.case, request=request, gaps=spread(text_tokens, 1))
    return _with_recording(calculate(case, simulation.server, simulation.startup))


def require_counts(simulation: Simulation) -> Simulation:
    """Return the simulation, or raise if its media's tokens could not be counted."""
    model = simulation.server.model
    if model.uncounted:
        raise NotCovered(say("simulate.cannot-count-images", reason=model.uncounted))
    if simulation.request.images and not model.takes_images:
        raise MmlabError(f"{model.name} takes no images. Choose a model that does.")
    for clip in count_clips(simulation.request, simulation.server):
        if clip.uncounted:
            modality, reason = clip.cost.modality, clip.uncounted
            raise NotCovered(
                say("simulate.cannot-count", modality=modality, model=model.name, reason=reason)
            )
    return simulation


def _with_recording(simulation: Simulation) -> Simulation:
    """Add what a real run recorded. Without a formula, nothing else knows vLLM's own part."""
    server, findings = simulation.server, simulation.findings
    is_counted = simulation.case.gaps is not None  # then only the profiler's part is missing
    if server.family.has_formula or server.model.uncounted:
        return simulation
    if is_counted and simulation.limits.profiled:
        return simulation
    question = recorded.request_question(server, simulation.request)
    run = None if is_counted else recorded.recall(server, question)
    if run is None:
        what = say("simulate.only-vllm-knows", release=server.release.name)
        unchecked = not_checked(what, fix=say("simulate.run-verify"))
        return replace(simulation, findings=(*findings, unchecked))
    if run["outcome"] != simulation.outcome:  # the real release is right
        findings = tuple(finding for finding in findings if finding.outcome == "ok")
        if run["outcome"] != "ok":
            findings = (recorded.real_finding(server, run["outcome"], run["error"]), *findings)
    if run["equals_processor"] is False:
        findings += (finding("token-drift", say("real.other-ids"), "warning", how="real vLLM"),)
    trace = simulation.trace and replace(simulation.trace, checked=bool(run["equals_processor"]))
    return replace(simulation, findings=findings, trace=trace)

"""Runs a case on a real release, and calculates it from the very files and flags that vLLM got."""

import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmlab.core import limits
from mmlab.core.behaviour import Behaviour
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import Finding
from mmlab.core.known_errors import known_errors
from mmlab.core.media import VideoCost
from mmlab.core.messages import Text, say
from mmlab.core.progress import Report
from mmlab.core.releases import first_with, installable
from mmlab.core.secrets import redact
from mmlab.core.trace import Range
from mmlab.models.model import Model
from mmlab.models.registry import find_model
from mmlab.models.shape import shape_of
from mmlab.models.stand_in import describe_stand_ins, write_folder
from mmlab.real.install import front_end
from mmlab.real.job import describe_deployment, describe_request, passed_on
from mmlab.real.session import HARNESS, WARM, Session, require_run
from mmlab.simulate import recorded
from mmlab.simulate.calculate import calculate
from mmlab.simulate.command.checks import check_deployment
from mmlab.simulate.command.quantization import has_own_config
from mmlab.simulate.request.tool_calls import TOOL_FLAGS
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.startup import start

_ENVIRONMENT_CODES = ("package-missing", "install-broken", "gpu-unavailable", "version-mismatch")


class RealRun(NamedTuple):
    measured: Behaviour
    simulation: Simulation  # of exactly what was run
    equals_processor: bool | None  # whether the ids are those of the Hugging Face processor
    notes: list[Text]
    worker: dict[str, Any]  # what harness/worker.py answered, or nothing
    doubtful_error: str | None  # with all flags, if a stand-in may have caused it


def with_real_sizes(model: Model) -> Model:
    """Return the model with its layers' sizes, which a built-in config leaves out."""
    if has_own_config(model):
        return model
    try:
        config = dict(shape_of(model).config)
    except NotCovered:
        return model
    if "text_config" not in model.config:  # Qwen2-VL's is flat, and early releases need that
        config = config.pop("text_config", {}) | config
    return replace(model, config=config)


def model_folder(simulation: Simulation, session: Session) -> tuple[Path, list[str]]:
    """Return the folder without weights that vLLM reads, and which of its parts are stand-ins."""
    model, with_code = with_real_sizes(simulation.server.model), simulation.case.trust_remote_code
    has_tokenizer = model.folder and (model.folder / "tokenizer.json").is_file()
    texts = [simulation.request.text] if model.family.byte_level_split and not has_tokenizer else []
    contents = repr((model.signature, model.config, texts, with_code))
    name = hashlib.sha256(contents.encode()).hexdigest()[:16]
    folder, listing = session.folder / name, session.folder / f"{name}.json"
    if not listing.exists():
        listing.write_text(json.dumps(write_folder(model, texts, folder, with_code)))
    return folder, json.loads(listing.read_text())


def _may_be_our_fault(start_error: str) -> bool:
    """Return whether an error is unknown, or may come from mmlab's installation of the release."""
    return all(error.code in _ENVIRONMENT_CODES for error in known_errors(start_error))


def _check_environment(
    simulation: Simulation, folder: Path, session: Session, report: Report
) -> None:
    """Raise unless the release starts with generous flags. Only then is a failure a verdict."""
    server = simulation.server
    generous = Deployment(
        server.model.name,
        server.deployment.vllm,
        gpu="H100",
        max_num_batched_tokens=32768,
        max_model_len=min(32768, server.model.context_length or 2048),
        dtype="bfloat16",
    )
    control = describe_deployment(
        replace(server, deployment=generous), simulation.case.trust_remote_code
    )
    started = require_run(session.start(control | {"model": str(folder)}, report))
    if error := started.get("start_error"):
        raise MmlabError(f"Could not run: {error}")


def _behaviour(started: dict[str, Any], answer: dict[str, Any]) -> Behaviour:
    if "start_error" in started:
        return Behaviour("error", started["start_error"])
    return Behaviour(
        outcome=answer["outcome"],
        error=answer.get("error"),
        dtype=started["dtype"],
        local_attention=started["local_attention"],
        budget=started["budget"],
        ids=tuple(answer["ids"]) if "ids" in answer else None,
        ranges=tuple(Range(*pair) for pair in answer["ranges"]) if "ranges" in answer else None,
    )


def _notes(server: Server, stand_ins: list[str], started: dict[str, Any]) -> list[Text]:
    notes = [say("real.no-gpu", gpu=server.gpu.name)]
    if stand_ins:
        notes.append(say("real.stand-ins", parts=describe_stand_ins(stand_ins)))
    else:
        notes.append(say("real.own-files"))
    if "tokenizer" in stand_ins:
        notes.append(say("real.stand-in-ids"))
    if started.get("runs_v0"):
        notes.append(say("real.v0-not-scheduled"))
    return notes


def _equals_processor(simulation: Simulation, measured: Behaviour) -> bool | None:
    if not measured.ids or not simulation.trace or not simulation.has_whole_trace:
        return None
    return measured.ids == simulation.trace.reference_ids


def _record(
    simulation: Simulation, server: Server, started: dict[str, Any], measured: Behaviour
) -> None:
    """Remember the run, so that later calculations for a model without a formula can use it."""
    if "largest_item" in started:
        profile = {key: started[key] for key in ("largest_item", "whole_items", "max_model_len")}
        recorded.remember(server, recorded.profile_question(server), profile)
    error = redact(measured.error)[:1000] if measured.error else None
    if "start_error" in started:
        recorded.remember(server, recorded.start_question(server), {"error": error})
    equals = _equals_processor(simulation, measured)
    run = {"outcome": measured.outcome, "error": error, "equals_processor": equals}
    recorded.remember(server, recorded.request_question(server, simulation.request), run)


def _check_runnable(simulation: Simulation) -> None:
    """Raise for what a real run cannot do."""
    request, model = simulation.request, simulation.server.model
    if simulation.case.fix == "pr":
        raise MmlabError('A real release runs as "released", or with the "complete" fix.')
    if not model.config:
        raise MmlabError(f"A real run needs the model's config, but {model.uncounted}")
    if request.videos and not simulation.server.release.installs_video_decoder:
        first = first_with("installs_video_decoder")
        raise MmlabError(
            f"A real run takes video from vLLM {first}. Earlier releases decode it "
            "with a package that they do not install."
        )
    if request.attached and any(video.fps for video in request.videos):
        raise MmlabError("The LLM class takes frames, not a file. Give width × height × frames.")
    # The processor holds every frame in memory several times over, unless vLLM rejects them first.
    videos = (cost for cost in simulation.costs if isinstance(cost, VideoCost))
    pixels = sum(cost.width * cost.height * cost.loaded_frames for cost in videos)
    is_rejected = simulation.stop is not None and "DECODE_BYTES" in (simulation.stop.error or "")
    if pixels > limits.PROCESSED_PIXELS and not is_rejected:
        raise MmlabError(
            f"The frames hold {pixels:,} pixels, and a real run takes {limits.PROCESSED_PIXELS:,} "
            "at most, so as not to fill this machine's memory. Use fewer or smaller frames."
        )


def _later_refusals(server: Server) -> list[Finding]:
    """Return the command's errors for which mmlab knows no message from vLLM's front end.

    Many are raised only in a worker or by a kernel, so a front end that starts disproves none.
    """
    findings = check_deployment(server)
    return [finding for finding in findings if finding.outcome == "error" and not finding.error]


def _as_it_ran(simulation: Simulation, server: Server, has_started: bool) -> Simulation:
    """Calculate again for the server that ran, and with media sent inline."""
    startup, later = start(server), _later_refusals(server) if has_started else []
    # The recorded start is left out, since it would make the calculation agree by copying.
    findings = tuple(
        finding
        for finding in startup.findings
        if finding.how != "real vLLM" and finding not in later
    )
    request = simulation.request.map_media(lambda medium: replace(medium, url=""))
    case = replace(simulation.case, request=request)
    return calculate(case, server, replace(startup, findings=findings))


def _doubtful_error(started: dict[str, Any], server: Server, stand_ins: list[str]) -> str | None:
    """Return a failure to start that a stand-in or a missing package may have caused."""
    error: str | None = started.get("start_error")
    if error is None:
        return started.get("could_not_run")
    codes = {known.code for known in known_errors(error)}
    # A parser may look for tokens that only the model's own tokenizer has.
    if "tokenizer" in stand_ins and "tokenizer" in error and not start(server).fails:
        return error
    is_from_config = "dtype" not in started
    is_doubtful = codes & set(_ENVIRONMENT_CODES) or not (codes or is_from_config)
    return error if is_doubtful and not start(server).fails else None


def _with_fewest_flags(server: Server) -> Server:
    """Return the server with only the flags that decide what becomes of a request."""
    flags = server.deployment.other_flags
    kept = {name: value for name, value in flags.items() if name in TOOL_FLAGS}
    return server.but(other_flags=kept, environment={})


def ask_worker(
    simulation: Simulation,
    deployment: dict[str, Any],
    session: Session,
    report: Report,
    available: int | None = None,
) -> dict[str, Any]:
    """Build the model and plan its KV cache in the real release. See harness/worker.py."""
    account = simulation.startup.memory.account
    guess = math.ceil(account.needed / 2**20) if account else 1
    question = deployment | {"available": available, "guessed_mib": guess}
    return require_run(session.ask(HARNESS / "worker.py", question, report))


def _needs_worker(simulation: Simulation) -> bool:
    """Return whether the model's sizes are known, and a GPU or a flag gives something to check."""
    server = simulation.server
    try:
        shape_of(server.model)
    except NotCovered:
        return False
    return bool(simulation.startup.memory.account or server.deployment.other_flags)


def _confirmed_by_worker(worker: dict[str, Any], server: Server) -> bool:
    """Return whether building the model failed in a way that no stand-in explains."""
    codes = {known.code for known in known_errors(worker.get("build_error", ""))}
    expected = {finding.code for finding in _later_refusals(server)}
    return bool(codes & {"parallel-size", *expected})


def run_real(simulation: Simulation, report: Report) -> RealRun:
    """Start the simulated server in its real release, and send it the request."""
    case, model = simulation.case, simulation.server.model
    _check_runnable(simulation)
    body = describe_request(simulation.request, simulation.server)
    version, date = installable(case.deployment.vllm)
    release = front_end(version, date, str(simulation.server.transformers or ""), report)
    with WARM.session(release, patched=case.fix == "complete") as session:
        folder, stand_ins = model_folder(simulation, session)

        def described(server: Server) -> dict[str, Any]:
            return describe_deployment(server, case.trust_remote_code) | {"model": str(folder)}

        server, doubtful_error = passed_on(simulation.server), None
        started, answer, worker = session.start(described(server), report), {}, {}
        fewest = _with_fewest_flags(server)
        if described(fewest) != described(server):
            doubtful_error = _doubtful_error(started, server, stand_ins)
        if doubtful_error:
            server, started = fewest, session.start(described(fewest), report)
        if "start_error" not in require_run(started):
            answer = session.send(described(server), body, report)
            if _needs_worker(simulation) and not doubtful_error:
                worker = ask_worker(simulation, described(server), session, report)
        elif _may_be_our_fault(started["start_error"]):
            _check_environment(simulation, folder, session, report)
        if _confirmed_by_worker(worker, server):
            started = started | {"start_error": worker["build_error"]}
        measured, versions = _behaviour(started, answer), {"vllm": version}
        versions["transformers"] = started["transformers"]
        server = server.but(**versions)
        if not model.family.has_formula:
            _record(simulation, simulation.server.but(**versions), started, measured)
        elif stand_ins:
            server = replace(server, model=replace(find_model(folder), name=model.name))
        as_it_ran = _as_it_ran(simulation, server, "start_error" not in started)
    equals_processor = _equals_processor(as_it_ran, measured)
    notes = _notes(server, stand_ins, started)
    return RealRun(measured, as_it_ran, equals_processor, notes, worker, doubtful_error)

"""A case on a real release, with the calculation made from the very files that vLLM read."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from mmlab.core import limits
from mmlab.core.behaviour import Behaviour
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.known_errors import known_errors
from mmlab.core.media import VideoCost
from mmlab.core.progress import Report
from mmlab.core.releases import installable
from mmlab.core.secrets import redact
from mmlab.core.trace import Range
from mmlab.models.registry import find_model
from mmlab.models.stand_in import write_folder
from mmlab.real.install import front_end
from mmlab.real.job import describe_deployment, describe_request
from mmlab.real.session import WARM, Session
from mmlab.simulate import recorded
from mmlab.simulate.calculate import calculate
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.startup import start
from mmlab.simulate.tool_calls import TOOL_FLAGS

# Faults that may be those of mmlab's own installation of the release, and so no verdict.
_ENVIRONMENT_CODES = ("package-missing", "install-broken", "gpu-unavailable", "version-mismatch")

FIRST_WITH_VIDEO = "0.8.3"


def _model_folder(seen: Simulation, session: Session) -> tuple[Path, list[str]]:
    """The weightless folder that vLLM reads, and which of its parts are stand-ins."""
    model, with_code = seen.server.model, seen.case.trust_remote_code
    has_tokenizer = model.folder and (model.folder / "tokenizer.json").is_file()
    texts = [seen.request.text] if model.family.byte_level_split and not has_tokenizer else []
    name = hashlib.sha256(repr((model.signature, texts, with_code)).encode()).hexdigest()[:16]
    folder, listing = session.folder / name, session.folder / f"{name}.json"
    if not listing.exists():
        listing.write_text(json.dumps(write_folder(model, texts, folder, with_code)))
    return folder, json.loads(listing.read_text())


def _check_environment(seen: Simulation, folder: Path, session: Session, report: Report) -> None:
    """A failed start is a verdict only if the release starts under generous flags."""
    server = seen.server
    generous = Deployment(
        server.model.name,
        server.deployment.vllm,
        gpu="H100",
        max_num_batched_tokens=32768,
        max_model_len=min(32768, server.model.context_length or 2048),
        dtype="bfloat16",
    )
    control = describe_deployment(server.but(**vars(generous)), seen.case.trust_remote_code)
    if error := session.start(control | {"model": str(folder)}, report).get("start_error"):
        raise MmlabError(f"Could not run: {error}")


def _measured(started: dict[str, Any], answer: dict[str, Any]) -> Behaviour:
    if "start_error" in started:
        return Behaviour("error", started["start_error"])
    return Behaviour(
        outcome=answer["outcome"],
        error=answer.get("error"),
        dtype=started["dtype"],
        local_attention=started["local_attention"],
        budget=started["budget"],
        ids=tuple(answer["ids"]) if "ids" in answer else None,
        ranges=tuple(Range(*each) for each in answer["ranges"]) if "ranges" in answer else None,
    )


def _notes(server: Server, stand_ins: list[str], started: dict[str, Any]) -> list[str]:
    notes = [f"No weights or GPU were used: vLLM was told that it has one {server.gpu.name}."]
    if stand_ins:
        notes.append(f"Stand-ins written by mmlab: {', '.join(stand_ins)}.")
    else:
        notes.append("The model's own config, tokenizer, template and processor were used.")
    if "tokenizer" in stand_ins:
        notes.append("Its ids are the model's at markers and newlines only.")
    if started.get("runs_v0"):
        notes.append("vLLM chose its V0 engine, whose scheduler was not run.")
    if skipped := [name for name in server.deployment.other_flags if name not in TOOL_FLAGS]:
        notes.append(f"Flags not passed on: {', '.join(skipped)}.")
    return notes


def _record(seen: Simulation, server: Server, started: dict[str, Any], measured: Behaviour) -> None:
    if "largest_item" in started:
        profile = {key: started[key] for key in ("largest_item", "whole_items", "max_model_len")}
        recorded.remember(server, recorded.profile_question(server), profile)
    error = measured.error and redact(measured.error)[:1000]
    if "start_error" in started:
        recorded.remember(server, recorded.start_question(server), {"error": error})
    equals = seen.trace.reference_ids == measured.ids if seen.trace and measured.ids else None
    run = {"outcome": measured.outcome, "error": error, "equals_processor": equals}
    recorded.remember(server, recorded.request_question(server, seen.request), run)


def _check_videos(seen: Simulation) -> None:
    """What a real run cannot do. Its processor holds every frame in memory, several times over."""
    if seen.request.videos and seen.server.release.version < Version(FIRST_WITH_VIDEO):
        raise MmlabError(
            f"A real run takes a video from vLLM {FIRST_WITH_VIDEO}. Earlier releases decode it "
            "with a package that they do not install."
        )
    if seen.request.attached and any(video.fps for video in seen.request.videos):
        raise MmlabError("The LLM class takes frames, not a file. Give width × height × frames.")
    videos = (cost for cost in seen.costs if isinstance(cost, VideoCost))
    pixels = sum(cost.width * cost.height * cost.loaded_frames for cost in videos)
    is_refused_unread = "DECODE" in ((seen.stop and seen.stop.error) or "")
    if pixels > limits.PROCESSED_PIXELS and not is_refused_unread:
        raise MmlabError(
            f"The frames hold {pixels:,} pixels, and a real run takes {limits.PROCESSED_PIXELS:,} "
            "at most, so as not to fill this machine's memory. Use fewer or smaller frames."
        )


def run_real(seen: Simulation, report: Report) -> Simulation:
    case, model = seen.case, seen.server.model
    if case.fix == "pr":
        raise MmlabError('A real release runs as "released", or with the "complete" fix.')
    if not model.config:
        raise MmlabError(f"A real run needs the model's config, but {model.uncounted}")
    _check_videos(seen)
    body = describe_request(seen.request, seen.server)
    version, date = installable(case.deployment.vllm)
    release = front_end(version, date, str(seen.server.transformers or ""), report)
    with WARM.session(release, patched=case.fix == "complete") as session:
        folder, stand_ins = _model_folder(seen, session)
        deployment = describe_deployment(seen.server, case.trust_remote_code) | {
            "model": str(folder)
        }
        started, answer = session.start(deployment, report), {}
        if "start_error" not in started:
            answer = session.send(deployment, body, report)
        elif all(each.code in _ENVIRONMENT_CODES for each in known_errors(started["start_error"])):
            _check_environment(seen, folder, session, report)
        measured = _measured(started, answer)
        server = seen.server.but(vllm=version, transformers=started["transformers"])
        if not model.family.has_formula:
            _record(seen, server, started, measured)
        elif stand_ins:
            server = replace(server, model=replace(find_model(folder), name=model.name))
        # The recorded start is left out: it would make the calculation agree by copying.
        startup = start(server)
        calculated = tuple(each for each in startup.findings if each.how != "real vLLM")
        notes = (*_notes(server, stand_ins, started), *startup.notes)
        again = calculate(case, server, replace(startup, findings=calculated, notes=notes))
    return replace(again, measured=measured)

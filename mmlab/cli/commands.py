"""One function for each command. Its docstring is the command's help."""

import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mmlab
from mmlab.analysis.diagnose import diagnose_case
from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip, require
from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.core.media import Cost
from mmlab.core.messages import counted
from mmlab.core.result import CaseResult, Result
from mmlab.core.storage import check_writable, remember_input, to_plain, write_atomically
from mmlab.read.case import read_case
from mmlab.read.text import parse_value
from mmlab.show.diagnosis import understood

_DEPLOYMENT_ARGUMENTS = ("serve", "vllm", "transformers", "gpu", "trust_remote_code")


class Answer(NamedTuple):
    data: Any  # what --json prints
    text: Callable[[], str]  # what is printed otherwise
    fault: bool  # whether the exit status is 1


def _attributes(owner: object, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


def _answer(result: Result, data: dict[str, Any], fault: bool) -> Answer:
    return Answer(data | {"basis": vars(result.basis)}, lambda: mmlab.text(result), fault)


def _finding_row(finding: Finding) -> dict[str, Any]:
    row = _attributes(finding, "code", "severity", "message", "fix", "evidence", "how", "source")
    row["fix_checked"] = bool(finding.passing)
    if finding.passing:
        row["fixed_command"] = finding.passing.deployment.command()
    return row


def _verdict(result: CaseResult, data: dict[str, Any], has_failed: bool = False) -> Answer:
    """Return the answer with the case's findings. Any error among them is a fault."""
    verdict = {"findings": list(map(_finding_row, result.findings)), "status": result.status}
    return _answer(result, verdict | data, has_failed or bool(result.errors))


def _rejoin_sizes(words: list[str]) -> list[str]:
    """Join the three words that an unquoted `4000 x 3000` arrives as."""
    # The words are joined by NUL, which no argument can hold.
    size = r"(?<![^\0])\d+(?:\0?[xX×]\0?\d+){1,2}(?![^\0])"
    return re.sub(size, lambda match: match[0].replace("\0", ""), "\0".join(words)).split("\0")


def _cost_row(cost: Cost, *size_names: str) -> dict[str, Any]:
    if cost.error:
        return _attributes(cost, *size_names, "error")
    grid = () if cost.modality == "audio" else ("grid",)
    return _attributes(cost, *size_names, *grid, "embeddings", "length")


def cost(args: Namespace) -> Answer:
    """Count the tile grid, embeddings and length of images and videos."""
    costs = mmlab.cost(
        _rejoin_sizes(args.images),
        args.model,
        mm_processor_kwargs=parse_value(args.mm_processor_kwargs or "{}", "--mm-processor-kwargs"),
        media_io_kwargs=parse_value(args.media_io_kwargs or "{}", "--media-io-kwargs"),
        **_attributes(args, "vllm", "transformers", "trust_remote_code"),
    )
    data = {"images": [_cost_row(image, "width", "height") for image in costs.images]}
    if costs.videos:
        data["videos"] = [_cost_row(video, "width", "height", "frames") for video in costs.videos]
    if costs.audio:
        data["audio"] = [_cost_row(audio, "seconds") for audio in costs.audio]
    return _answer(costs, data, any(cost.error for cost in costs.media))


def outputs(args: Namespace) -> Answer:
    """Label generations as loop, empty, gibberish, echo, wrong-script, error, cut-off or ok."""
    labelled = mmlab.outputs(args.file)
    has_fault = any(reading.label != "ok" for reading in labelled.readings)
    readings = zip(labelled.ids, to_plain(labelled.readings), strict=True)
    rows = [{"id": row_id, **reading} for row_id, reading in readings]
    return _answer(labelled, {"outputs": rows}, has_fault)


def _check_output(args: Namespace, flag: str, *endings: str) -> None:
    """Refuse a bad output name before any slow work, such as the name of one of the inputs."""
    path = getattr(args, flag)
    if path is None:
        return
    if not path.lower().endswith(endings):
        raise MmlabError(
            f"--{flag} takes a name that ends in {', '.join(endings)}, not {clip(path)}."
        )
    for name in ("request", "source", "serve", "log", "images", "sizes"):
        value = getattr(args, name, None) or []
        for word in value if isinstance(value, list) else [value]:
            source = "/dev/stdin" if word == "-" else os.path.expanduser(word)
            if os.path.exists(source):
                remember_input(source)
    check_writable(path)


def _check_report(args: Namespace) -> None:
    if args.report:
        from mmlab.reports.report import ENDINGS, STANDALONE_ENDINGS

        _check_output(args, "report", *ENDINGS)
    if args.standalone and not (args.report and args.report.lower().endswith(STANDALONE_ENDINGS)):
        raise MmlabError("--standalone needs a --report whose name ends in .ipynb or .zip.")


def _case_arguments(args: Namespace) -> dict[str, Any]:
    _check_report(args)
    names = (*_DEPLOYMENT_ARGUMENTS, "model", "images", "fetch")
    request = [sys.stdin.read() if word == "-" else word for word in args.request] or None
    log = [sys.stdin.read() + "\n\n" if word == "-" else Path(word) for word in args.log or ()]
    return _attributes(args, *names) | {"request": request, "log": log}


def _save_report(args: Namespace, *results: Result) -> None:
    if args.report:
        report = mmlab.report(*results, **_attributes(args, "keep_text", "keep_images", "shrink"))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            report.save(args.report, standalone=args.standalone)


def _save_plot(args: Namespace, result: Result) -> None:
    if args.plot:
        from mmlab.show.canvas import to_png

        write_atomically(args.plot, to_png(mmlab.plot(result)))


def diagnose(args: Namespace) -> Answer:
    """Find out why a request fails, from a script, a serve command, a log or a whole issue."""
    case = read_case(**_case_arguments(args), forgiving=True)
    case = replace(case, symptom=args.symptom or case.symptom)
    diagnosis = diagnose_case(case, with_fit=bool(args.report))
    _save_report(args, diagnosis)
    return _verdict(diagnosis, {"sharpen": diagnosis.sharpen, "understood": understood(diagnosis)})


def verify(args: Namespace) -> Answer:
    """Run a request through a real vLLM release, with no GPU or weights."""
    arguments = _case_arguments(args)
    run = mmlab.verify(**arguments, fix="complete" if args.patched else "released")
    if args.report:
        _save_report(args, mmlab.diagnose(**arguments), run)  # with the log and collect_env
    data = to_plain(_attributes(run, "outcome", "agrees", "state", "measured", "calculated"))
    return _verdict(run, data, has_failed=run.state != "ok")


def bisect(args: Namespace) -> Answer:
    """Find the vLLM releases at which a request's outcome changes."""
    bisection = mmlab.bisect(**_case_arguments(args), first=args.first, last=args.last)
    _save_report(args, bisection)
    runs = [
        {"vllm": run.deployment.vllm, "state": run.state, "agrees": run.agrees}
        for run in bisection.runs
    ]
    data = {"edges": to_plain(bisection.edges), "runs": runs, "searched": bisection.searched}
    return _answer(bisection, data, any(run.state != "ok" or run.errors for run in bisection.runs))


def probe(args: Namespace) -> Answer:
    """Tell whether your running server is healthy, overloaded, frozen or starved."""
    _check_report(args)
    _check_output(args, "plot", ".png")
    request = sys.stdin.read() if args.request == "-" else args.request
    names = ("model", "api_key", "serve", "gpu", "images", "send", "seconds", "timeout")
    result = mmlab.probe(args.url, request, **_attributes(args, *names))
    _save_report(args, result)
    if len(result.counters) > 1:  # without counters there is still a verdict to print
        _save_plot(args, result)
    keys = ("state", "counters", "pings", "request_outcome", "tokenized")
    return _verdict(result, to_plain(_attributes(result, *keys)))


def scan(args: Namespace) -> Answer:
    """Check a folder of images or a JSON Lines file of requests against a deployment."""
    _check_output(args, "csv", ".csv")
    _check_output(args, "plot", ".png")
    options = _attributes(args, *_DEPLOYMENT_ARGUMENTS, "text_tokens", "csv")
    options |= _attributes(args, "from_vllm", "images", "sizes", "fetch")
    result = mmlab.scan(args.source, args.model, **options)
    _save_plot(args, result)
    keys = ("counts", "histogram", "problems", "flags", "beyond_flags", "tiles", "percentiles")
    has_failed = any(row.code != NOT_CHECKED for row in result.problems)
    data = to_plain(_attributes(result, "total", *keys))
    if not result.from_vllm:
        return _verdict(result, data, has_failed)
    data |= to_plain(_attributes(result, "from_vllm", "changes"))
    return _verdict(result, data)._replace(fault=bool(result.new_faults))


def memory(args: Namespace) -> Answer:
    """Estimate GPU memory: whether vLLM starts, and how many requests run at once."""
    _check_output(args, "plot", ".png")
    options = _attributes(args, *_DEPLOYMENT_ARGUMENTS, "request", "images", "text_tokens")
    layout = mmlab.memory(args.model, log=Path(args.log) if args.log else None, **options)
    _save_plot(args, layout)
    data: dict[str, Any] = {
        name: value for name, value in vars(layout).items() if type(value) in (bool, int, float)
    }
    data["kv_cache_range"] = layout.kv_cache_range
    data["load"] = vars(layout.load) if layout.load else None
    shortage = layout.finding
    data["finding"] = _attributes(shortage, "code", "severity", "message") if shortage else None
    data["cures"] = [
        {"cost": cure.cost, "fix": cure.fix, "fixed_command": cure.deployment.command()}
        for cure in layout.cures
    ]
    return _verdict(layout, data, has_failed=not layout.fits)


def envs(args: Namespace) -> Answer:
    """List the cached vLLM environments with their sizes, or remove some."""
    from mmlab.real import install

    names = args.remove
    if names == ["all"]:
        names = [environment.name for environment in install.list_environments()]
    for name in names:
        install.remove_environment(name)
    environments = install.list_environments()
    lines = [
        f"{entry.size_bytes / 1e9:6.2f} GB  {entry.name}{'' if entry.ready else ' (unfinished)'}"
        for entry in environments
    ]
    text = "\n".join([*lines, f"{len(environments)} in {install.cache_root()}"])
    return Answer({"environments": to_plain(environments)}, lambda: text, False)


def lab(args: Namespace) -> Answer:
    """Copy the notebooks to a folder, overwriting nothing, and open them in JupyterLab."""
    from mmlab.portable.notebooks import copy_notebooks

    if not args.no_open:
        try:
            require("jupyterlab", "lab")
        except MmlabError as error:
            raise MmlabError(f"{error}\nTo only copy the notebooks, pass --no-open.") from error
    copied, skipped = copy_notebooks(args.folder, args.standalone)
    noun = "standalone notebook" if args.standalone else "notebook"
    text = f"Copied {counted(len(copied), noun)} to {args.folder}."
    if not copied:
        text = f"The notebooks are already in {args.folder}, and were left as they are."
    elif skipped:
        text += f" Already there, and left as they are: {', '.join(skipped)}."
    if skipped and args.standalone:
        text += " For standalone copies of those, choose another folder."
    if not args.no_open:
        print(text, file=sys.stderr, flush=True)
        # By default Jupyter drops an upload over 10 MiB in silence.
        large = {"websocket_max_message_size": limits.FILE_BYTES}
        options = ["--ip=127.0.0.1", f"--ServerApp.tornado_settings={large}"]
        if os.name == "posix" and os.geteuid() == 0:
            options.append("--allow-root")
        # JupyterLab replaces this process, so none is left behind.
        os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, str(args.folder)])
    return Answer({"copied": copied, "skipped": skipped}, lambda: text, False)

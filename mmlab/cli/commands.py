"""One function a command. Its docstring is the command's help."""

import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mmlab
from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip, require
from mmlab.core.messages import counted
from mmlab.core.result import Result
from mmlab.core.samples import copy_notebooks
from mmlab.core.storage import check_writable, remember_input, to_plain, write_atomically
from mmlab.diagnosis.pasted import diagnose_paste
from mmlab.read.case import read_case
from mmlab.read.text import parse_value
from mmlab.show.reading import understood


class Answer(NamedTuple):
    data: Any
    text: Callable[[], str]
    fault: bool


def _answer(result: Result, data: dict[str, Any], fault: bool) -> Answer:
    return Answer(data | {"basis": vars(result.basis)}, lambda: mmlab.text(result), fault)


def _rejoin_sizes(words: list[str]) -> list[str]:
    """An unquoted `4000 x 3000` reaches us as three words."""
    size = r"(?<![^\0])\d+(?:\0?[xX×]\0?\d+){1,2}(?![^\0])"
    return re.sub(size, lambda found: found[0].replace("\0", ""), "\0".join(words)).split("\0")


def _cost_rows(costs: Sequence[Any], sizes: tuple[str, ...]) -> list[dict[str, Any]]:
    counts = ("embeddings", "length") if "seconds" in sizes else ("grid", "embeddings", "length")
    return [
        {key: getattr(each, key) for key in (*sizes, *(("error",) if each.error else counts))}
        for each in costs
    ]


def cost(args: Namespace) -> Answer:
    """Tile grid, embeddings and length of images and videos."""
    kwargs = parse_value(args.mm_processor_kwargs or "{}", "--mm-processor-kwargs")
    costs = mmlab.cost(
        _rejoin_sizes(args.images),
        args.model,
        vllm=args.vllm,
        transformers=args.transformers,
        mm_processor_kwargs=kwargs,
        media_io_kwargs=parse_value(args.media_io_kwargs or "{}", "--media-io-kwargs"),
        trust_remote_code=args.trust_remote_code,
    )
    data = {"images": _cost_rows(costs.images, ("width", "height"))}
    if costs.videos:
        data["videos"] = _cost_rows(costs.videos, ("width", "height", "frames"))
    if costs.audio:
        data["audio"] = _cost_rows(costs.audio, ("seconds",))
    return _answer(costs, data, any(each.error for each in costs.media))


def outputs(args: Namespace) -> Answer:
    """Label generations as loop, empty, echo, wrong-script or ok."""
    found = mmlab.outputs(args.file)
    faulty = any(reading.label != "ok" for reading in found.readings)
    return _answer(found, {"outputs": to_plain(found.readings)}, faulty)


def _check_output(args: Namespace, flag: str, *endings: str) -> None:
    """Refuse an output's name before any slow work, such as one that another argument reads."""
    path = getattr(args, flag)
    if path is None:
        return
    if not path.lower().endswith(endings):
        raise MmlabError(
            f"--{flag} takes a name that ends in {', '.join(endings)}, not {clip(path)}."
        )
    for name in ("request", "source", "serve", "log", "images"):
        value = getattr(args, name, None) or []
        for word in value if isinstance(value, list) else [value]:
            source = "/dev/stdin" if word == "-" else os.path.expanduser(word)
            if os.path.exists(source):
                remember_input(source)
    check_writable(path)


def _case_arguments(args: Namespace) -> dict[str, Any]:
    if args.report:
        from mmlab.reports.files import ENDINGS

        _check_output(args, "report", *ENDINGS)
    names = (
        "model",
        "serve",
        "vllm",
        "transformers",
        "gpu",
        "images",
        "fetch",
        "trust_remote_code",
    )
    given = {name: getattr(args, name) for name in names}
    request = [sys.stdin.read() if each == "-" else each for each in args.request] or None
    log = [sys.stdin.read() + "\n\n" if each == "-" else Path(each) for each in args.log or ()]
    return given | {"request": request, "log": log}


def _report(args: Namespace, *results: Result) -> None:
    if args.report:
        made = mmlab.report(
            *results, keep_text=args.keep_text, keep_images=args.keep_images, shrink=args.shrink
        )
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            made.save(args.report)


def diagnose(args: Namespace) -> Answer:
    """Find why a request fails, from whatever you have: a script, a command, a log, an issue."""
    case = read_case(**_case_arguments(args), forgiving=True)
    found = diagnose_paste(replace(case, symptom=args.symptom), with_fit=bool(args.report))
    _report(args, found)
    keys = ("code", "severity", "message", "fix", "evidence", "how", "source")
    findings = [
        {key: getattr(each, key) for key in keys}
        | {"fix_checked": bool(each.passing)}
        | ({"fixed_command": each.passing.deployment.command()} if each.passing else {})
        for each in found.findings
    ]
    data = {"findings": findings, "status": found.status, "sharpen": found.sharpen}
    return _answer(found, data | {"understood": understood(found)}, bool(found.errors))


def verify(args: Namespace) -> Answer:
    """Run a request through a real vLLM release, with no GPU or weights."""
    given = _case_arguments(args)
    run = mmlab.verify(**given, fix="complete" if args.patched else "released")
    if args.report:
        _report(args, mmlab.diagnose(**given), run)  # with the log and collect_env
    data = {"outcome": run.outcome, "agrees": run.agrees, "state": run.state}
    sides = to_plain({"measured": run.measured, "calculated": run.calculated})
    return _answer(run, data | sides, run.state != "ok")


def bisect(args: Namespace) -> Answer:
    """Find the vLLM releases at which a request's outcome changes."""
    found = mmlab.bisect(**_case_arguments(args), first=args.first, last=args.last)
    _report(args, found)
    runs = [{"vllm": r.deployment.vllm, "state": r.state, "agrees": r.agrees} for r in found.runs]
    data = {"edges": to_plain(found.edges), "runs": runs, "searched": found.searched}
    return _answer(found, data, any(run.state != "ok" for run in found.runs))


def scan(args: Namespace) -> Answer:
    """Check a folder of images or a JSON Lines file of requests against a deployment."""
    _check_output(args, "csv", ".csv")
    _check_output(args, "plot", ".png")
    names = ("serve", "vllm", "transformers", "gpu", "text_tokens", "csv", "trust_remote_code")
    found = mmlab.scan(args.source, args.model, **{name: getattr(args, name) for name in names})
    if args.plot:
        from mmlab.show.canvas import to_png

        write_atomically(args.plot, to_png(mmlab.plot(found)))
    keys = ("counts", "histogram", "problems", "flags", "beyond_flags", "tiles", "percentiles")
    data = to_plain({"total": found.total} | {key: getattr(found, key) for key in keys})
    return _answer(found, data, bool(found.problems))


def memory(args: Namespace) -> Answer:
    """Lay out one GPU's memory: whether vLLM starts, and how many requests run at once."""
    _check_output(args, "plot", ".png")
    names = ("serve", "vllm", "transformers", "gpu", "request", "images", "text_tokens")
    found = mmlab.memory(
        args.model,
        log=args.log and Path(args.log),
        trust_remote_code=args.trust_remote_code,
        **{name: getattr(args, name) for name in names},
    )
    if args.plot:
        from mmlab.show.canvas import to_png

        write_atomically(args.plot, to_png(mmlab.plot(found)))
    data = {name: value for name, value in vars(found).items() if type(value) in (bool, int, float)}
    data |= {"kv_cache_range": found.kv_cache_range, "load": found.load and vars(found.load)}
    data["finding"] = found.finding and {
        key: getattr(found.finding, key) for key in ("code", "severity", "message")
    }
    data["cures"] = [
        {"cost": each.cost, "fix": each.fix, "fixed_command": each.deployment.command()}
        for each in found.cures
    ]
    return _answer(found, data, not found.fits)


def envs(args: Namespace) -> Answer:
    """List the cached vLLM environments with their sizes, or remove some."""
    from mmlab.real import cache

    names = (
        [each.name for each in cache.list_environments()] if args.remove == ["all"] else args.remove
    )
    for name in names:
        cache.remove_environment(name)
    found = cache.list_environments()
    lines = [
        f"{e.size_bytes / 1e9:6.2f} GB  {e.name}{'' if e.ready else ' (unfinished)'}" for e in found
    ]
    text = "\n".join([*lines, f"{len(found)} in {cache.cache_root()}"])
    return Answer({"environments": to_plain(found)}, lambda: text, False)


def lab(args: Namespace) -> Answer:
    """Copy the notebooks to a folder, overwriting nothing, and open them in JupyterLab."""
    if not args.no_open:
        require("jupyterlab", "lab")
    copied = copy_notebooks(args.folder)
    text = f"Copied {counted(len(copied), 'notebook')} to {args.folder}."
    if not copied:
        text = f"The notebooks are already in {args.folder}, and were left as they are."
    if not args.no_open:
        print(text, file=sys.stderr, flush=True)
        # In our place, so that no process is left behind.
        # By default Jupyter drops an upload over 10 MiB in silence.
        large = {"websocket_max_message_size": limits.FILE_BYTES}
        options = ["--ip=127.0.0.1", f"--ServerApp.tornado_settings={large}"]
        if os.name == "posix" and os.geteuid() == 0:
            options.append("--allow-root")
        os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, str(args.folder)])
    return Answer({"copied": [path.name for path in copied]}, lambda: text, False)

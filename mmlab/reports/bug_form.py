"""Fills in the two fields of vLLM's bug form."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.verify import Verification
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding
from mmlab.core.flags import long_flag
from mmlab.core.log import format_traceback
from mmlab.core.request import Request
from mmlab.core.result import CaseResult, Result
from mmlab.generate.sweep import Sweep
from mmlab.reports.reproduction import WRONG_OUTPUT, Reproduction
from mmlab.reports.script import script_of
from mmlab.reports.stored import Contents
from mmlab.reports.sweep_script import about_images, sweep_in
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of

_COLLECT_ENV = (
    "wget https://raw.githubusercontent.com/vllm-project/vllm/main/vllm/collect_env.py\n"
    "python collect_env.py"
)
_LONGEST_LISTING = 20_000
_GITHUB_THREAD = re.compile(r"https://github\.com/[\w.-]+/[\w.-]+/(?:issues|pull)/\d+")
_SYMPTOMS = {
    "hang": "vLLM accepts the request and never answers it.",
    "rejected": "vLLM rejects the request.",
    "error": "vLLM raises an error.",
    "ok": "vLLM raises no error, but the model's output is wrong.",
}


def _request_block(request: Request) -> b.Code:
    short = request.map_parts(lambda part: replace(part, text=b.shorten(part.text, 1200)))
    options = {name: value for name, value in request.options.items() if value is not None}
    short = replace(short, prompt=short.prompt and b.shorten(short.prompt, 3000), options=options)
    body = short.body(lambda image: f"<any image of {image}>" if image.known else "<any image>")
    return b.Code(b.shorten(json.dumps(body, indent=1, ensure_ascii=False, default=str), 8000))


def _written_with(contents: Contents) -> b.Small:
    versions = ", ".join(f"{name} {value}" for name, value in contents.environment.items())
    return b.Small(f"This report was written on {contents.created} with {versions}.")


def _environment(contents: Contents) -> Iterator[b.Block]:
    if contents.reproduction:
        given = contents.reproduction.given
        values = (given.model, given.vllm, given.transformers, given.gpu)
        row = [value or "not given" for value in values]
        yield b.Table(["model", "vLLM", "transformers", "GPU"], [row])
    if contents.diagnosis and contents.diagnosis.environment:
        title = "The output of collect_env.py, without paths, hosts and unknown variables"
        yield b.Fold(title, [b.Code(contents.diagnosis.environment)])
    else:
        yield b.Line("Not included", "the output of collect_env.py. On the server, run:")
        yield b.Code(_COLLECT_ENV, "sh")
    yield _written_with(contents)


def _expected(finding: Finding) -> str:
    if finding.outcome == "hang" or finding.code == "encoder-hang":
        return "vLLM answers the request, or rejects the request or the flags with an error."
    if finding.code in WRONG_OUTPUT:
        return "vLLM gives the same prompt token ids and the same answer as transformers."
    return "vLLM starts and answers the request."


def _logged(finding: Finding) -> Iterator[b.Block]:
    """Yield the log's line, inside its traceback if it has one."""
    chain = list(finding.traceback)
    if not any(raised.frames for raised in chain):
        yield b.Line("Observed in the log", finding.log_line or finding.message)
        return
    quoted = next((index for index, raised in enumerate(chain) if raised.message), 0)
    chain[quoted] = replace(chain[quoted], type="", message=finding.log_line)
    yield b.Line("Observed in the log", "this traceback, shown without its source lines.")
    yield b.Code(b.shorten(format_traceback(chain), _LONGEST_LISTING))


def _measured(run: Verification, has_neutral_text: bool) -> Iterator[b.Block]:
    caveat = " It ran the original prompt, not the neutral text below." if has_neutral_text else ""
    yield b.Line("Observed, with no GPU or weights", run.answer + caveat)
    if run.measured.error:
        yield b.Code(run.measured.error)


def _calculated(finding: Finding) -> Iterator[b.Block]:
    is_recorded = finding.how == "real vLLM"
    label = "Observed earlier, with no GPU or weights" if is_recorded else "Calculated, not run"
    yield b.Line(label, _SYMPTOMS.get(finding.outcome, _SYMPTOMS["error"]))
    if finding.error:
        yield b.Code(finding.error)


def _observed(finding: Finding, given: Deployment, contents: Contents) -> Iterator[b.Block]:
    runs = (result for result in contents.results if isinstance(result, Verification))
    run = next((run for run in runs if run.deployment.flags() == given.flags()), None)
    if finding.is_logged:
        yield from _logged(finding)
    if run:
        yield from _measured(run, contents.has_neutral_text)
    elif finding.how == "measured":
        yield b.Line("Observed on the running server", finding.message)
    elif not finding.is_logged:
        yield from _calculated(finding)
    if not finding.is_logged and finding.evidence not in ("", finding.error):
        yield b.Line("Details", finding.evidence)
    for result in contents.results:
        if isinstance(result, Bisection):
            yield b.Line("Observed across releases", result.summary)


def _upstream(finding: Finding, diagnosis: Diagnosis | None) -> Iterator[b.Block]:
    if _GITHUB_THREAD.fullmatch(finding.source):
        yield b.Line("Known upstream, so read this before filing a new issue", finding.source)
    elif finding.source:
        yield b.Line("See", finding.source)
    fit = diagnosis.fit if diagnosis else None
    if fit and fit.verdict.cause == finding.code and fit.by_release:
        fixed, newest = fit.next_working_release, fit.by_release[-1].release
        text = f"It passes from {fixed}." if fixed else f"It fails on every release up to {newest}."
        yield b.Line("Later releases (calculated)", text)


def _command(deployment: Deployment) -> Iterator[b.Block]:
    if deployment.model and not deployment.offline:
        yield b.Code(deployment.command(), "sh")
    if withheld := [name for name, value in deployment.other_flags.items() if value is None]:
        yield b.Line("Also given, with their values withheld", " ".join(map(long_flag, withheld)))


def _caveats(reproduction: Reproduction) -> Iterator[b.Block]:
    if reproduction.failing and not reproduction.is_shown:
        text = "mmlab's calculation does not show this finding for the request below"
        yield b.Line("Not reproduced", f"{text}, so the script has no control and may pass.")
    elif reproduction.is_example:
        text = "The script's request or settings were chosen by mmlab to trigger the finding."
        yield b.Line("An example", text)


def _script(contents: Contents) -> Iterator[b.Block]:
    reproduction = contents.reproduction
    script = script_of(contents)
    if script and len(script) > _LONGEST_LISTING:
        yield b.Line("To reproduce", "run report.py, which is too long to show here. It sends:")
        if reproduction and reproduction.failing:
            yield _request_block(reproduction.failing.request)
    elif script:
        sweep = None if contents.finding else sweep_in(contents.results)
        files = (sweep and about_images(sweep)) or "It needs no other file."
        yield b.Line("To reproduce", f"save this as report.py and run it. {files}")
        yield b.Code(script.rstrip(), "python")
    elif contents.diagnosis and contents.diagnosis.request:
        yield _request_block(contents.diagnosis.request)


def _control(finding: Finding, reproduction: Reproduction) -> Iterator[b.Block]:
    label = "Control (passes by calculation)" if reproduction.control else "Advice (not checked)"
    yield b.Line(label, finding.fix)
    if reproduction.harness:
        text = "report_no_gpu.py, in the report's .zip, runs the installed vLLM without the model."
        yield b.Line("With no GPU or weights", text)


def _without_verdict(result: CaseResult) -> list[b.Block]:
    """Return a result's view without its verdict, which the report has already stated."""
    blocks = blocks_of(replace(result, findings=()))
    return [block for block in blocks if not isinstance(block, b.Banner)]


def _evidence(diagnosis: Diagnosis, finding: Finding | None) -> Iterator[b.Block]:
    others = [other for other in diagnosis.findings if not finding or other.code != finding.code]
    if others:
        lines = [b.Line(f"{other.code} ({other.severity})", other.message) for other in others]
        yield b.Fold("Other findings, which the script is not about", lines)
    if diagnosis.trace and diagnosis.trace.verdict != "same":
        yield b.Fold("The prompt, token by token (calculated)", _without_verdict(diagnosis.trace))
    if diagnosis.fit and diagnosis.fit.outcome != "ok":
        yield b.Fold("The budget (calculated)", _without_verdict(diagnosis.fit))
    yield from b.footer(diagnosis.basis)


def _other_result(result: Result, contents: Contents) -> b.Fold:
    blocks = blocks_of(result)
    if contents.finding and isinstance(result, Verification) and result.agrees:
        blocks = _without_verdict(result)
    request = getattr(result, "request", None)
    if isinstance(result, Sweep):
        request = result.requests[result.worst_prompt()]
    failing = contents.reproduction.failing if contents.reproduction else None
    is_in_script = failing is not None and request == failing.request
    if request and not is_in_script and not contents.diagnosis:
        blocks = [_request_block(request), *blocks]
    return b.Fold(type(result).__name__, blocks, open=not contents.finding)


def _description(contents: Contents) -> Iterator[b.Block]:
    reproduction, diagnosis, finding = contents.reproduction, contents.diagnosis, contents.finding
    if reproduction and finding:
        if contents.title != finding.message:
            yield b.Line("Finding", finding.message)
        yield b.Line("Expected", _expected(finding))
        yield from _observed(finding, reproduction.given, contents)
        yield from _upstream(finding, diagnosis)
        yield from _command(reproduction.given)
        yield from _caveats(reproduction)
        yield from _script(contents)
        yield from _control(finding, reproduction)
    else:
        if reproduction:
            yield from _command(reproduction.given)
        yield from _script(contents)
    if diagnosis:
        yield from _evidence(diagnosis, finding)
    for result in contents.results:
        if result is not diagnosis:
            yield _other_result(result, contents)


def _is_about_vllm(contents: Contents) -> bool:
    """Return False for a sweep whose answers all came from something other than vLLM."""
    versions = (version for result in contents.results for version in result.basis.versions)
    names_vllm = any(version.partition(" ")[0] == "vLLM" for version in versions)
    return names_vllm or bool(contents.reproduction) or not sweep_in(contents.results)


def sections(contents: Contents) -> list[tuple[str, list[b.Block]]]:
    """Return the blocks of each field, under the label that the form gives it."""
    if not _is_about_vllm(contents):
        caveat = b.Line("Not confirmed on vLLM", "the script shows whether it gives these answers.")
        return [("Results", [caveat, *_description(contents), _written_with(contents)])]
    return [
        ("Your current environment", list(_environment(contents))),
        ("🐛 Describe the bug", list(_description(contents))),
    ]


def heading(contents: Contents) -> str:
    """Return the issue's title, which names the model."""
    sweep = sweep_in(contents.results)
    model = sweep.basis.model if sweep else ""
    if contents.reproduction:
        model = contents.reproduction.given.model
    name = model.rpartition("/")[2]
    return contents.title if name in contents.title else f"{name}: {contents.title}"


def tag(contents: Contents) -> str:
    """Return what vLLM's form puts before a title, unless the report shows nothing of vLLM."""
    return "[Bug]: " if _is_about_vllm(contents) else ""

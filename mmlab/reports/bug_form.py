"""What goes into the two fields of vLLM's bug form."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.verify import Verification
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding
from mmlab.core.log import format_traceback
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.reports.contents import Contents
from mmlab.reports.logs import quoted_error
from mmlab.reports.reproduction import WRONG_OUTPUT, Reproduction
from mmlab.reports.script import script_of
from mmlab.reports.without_text import has_neutral_text
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of

_COLLECT_ENV = (
    "wget https://raw.githubusercontent.com/vllm-project/vllm/main/vllm/collect_env.py\n"
    "python collect_env.py"
)
_LONGEST_LISTING = 20_000
_THREAD = re.compile(r"https://github\.com/[\w.-]+/[\w.-]+/(?:issues|pull)/\d+")
_SYMPTOMS = {
    "hang": "vLLM admits the request and never answers it.",
    "rejected": "vLLM refuses the request.",
    "error": "vLLM raises an error.",
    "ok": "vLLM raises no error, and what the model computes is wrong.",
}


def request_block(request: Request) -> b.Code:
    short = request.map_parts(lambda part: replace(part, text=b.shorten(part.text, 1200)))
    options = {name: value for name, value in request.options.items() if value is not None}
    short = replace(short, prompt=short.prompt and b.shorten(short.prompt, 3000), options=options)
    body = short.body(lambda image: f"<any image of {image}>" if image.known else "<any image>")
    return b.Code(b.shorten(json.dumps(body, indent=1, ensure_ascii=False, default=str), 8000))


def environment_blocks(contents: Contents) -> Iterator[b.Block]:
    if plan := contents.reproduction:
        given = plan.given
        facts = {"vLLM": given.vllm, "transformers": given.transformers, "GPU": given.gpu}
        head = {"model": given.model, **facts}
        yield b.Table(list(head), [[value or "not given" for value in head.values()]])
    found = contents.diagnosis
    if collected := found and (found.environment or (found.reading and found.reading.collect_env)):
        title = "The output of collect_env.py, without paths, hosts and unknown variables"
        yield b.Fold(title, [b.Code(collected)])
    else:
        yield b.Line("Not included", "the output of collect_env.py. On the server, run:")
        yield b.Code(_COLLECT_ENV, "sh")
    here = ", ".join(f"{name} {value}" for name, value in contents.environment.items())
    yield b.Small(f"This report was written on {contents.created} with {here}.")


def _expected(finding: Finding) -> str:
    if finding.outcome == "hang" or finding.code == "encoder-hang":
        return "vLLM answers the request, or else refuses the request or the flags with an error."
    if finding.code in WRONG_OUTPUT:
        return "vLLM gives the prompt ids and the answer that transformers gives."
    return "vLLM starts and answers the request."


def _real_run(contents: Contents, plan: Reproduction) -> Verification | None:
    runs = (each for each in contents.results if isinstance(each, Verification))
    same = (run for run in runs if run.deployment.flags() == plan.given.flags())
    return next(same, None)


def _logged(finding: Finding) -> Iterator[b.Block]:
    chain = list(finding.traceback)
    if not any(each.frames for each in chain):
        yield b.Line("Observed in the log", finding.evidence)
        return
    at = next((at for at, each in enumerate(chain) if each.message), 0)
    chain[at] = replace(chain[at], type="", message=quoted_error(finding))
    yield b.Line("Observed in the log", "this traceback, here without its source lines.")
    yield b.Code(b.shorten(format_traceback(chain), _LONGEST_LISTING))


def _observed(finding: Finding, run: Verification | None) -> Iterator[b.Block]:
    if "log" in finding.how:
        yield from _logged(finding)
    if run:
        caveat = " It ran the original prompt, not the neutral text below."
        summary = run.summary + caveat if has_neutral_text(run) else run.summary
        yield b.Line("Observed, with no GPU or weights", summary)
        if run.measured.error:
            yield b.Code(run.measured.error)
    if "log" not in finding.how and not run:
        is_recorded = "real vLLM" in finding.how
        label = "Observed earlier, with no GPU or weights" if is_recorded else "Calculated, not run"
        yield b.Line(label, _SYMPTOMS.get(finding.outcome, _SYMPTOMS["error"]))
        if finding.error:
            yield b.Code(finding.error)
    if "log" not in finding.how and finding.evidence not in ("", finding.error):
        yield b.Line("Figures", finding.evidence)


def _upstream(finding: Finding, found: Diagnosis | None) -> Iterator[b.Block]:
    if _THREAD.fullmatch(finding.source):
        yield b.Line("Known upstream, so read this before filing a new issue", finding.source)
    elif finding.source:
        yield b.Line("See", finding.source)
    fit = found.fit if found else None
    if fit and fit.verdict.cause == finding.code and fit.by_release:
        fixed, newest = fit.next_working_release, fit.by_release[-1].release
        text = f"It passes from {fixed}." if fixed else f"No release to {newest} lets it pass."
        yield b.Line("Later releases (calculated)", text)


def _command(deployment: Deployment) -> Iterator[b.Block]:
    if deployment.model and not deployment.offline:
        yield b.Code(deployment.command(), "sh")
    if withheld := [name for name, value in deployment.other_flags.items() if value is None]:
        flags = " ".join(f"--{name.replace('_', '-')}" for name in withheld)
        yield b.Line("Also given, with values that are withheld", flags)


def _script(contents: Contents) -> Iterator[b.Block]:
    plan, script = contents.reproduction, script_of(contents.reproduction, contents.results)
    if plan and plan.finding and plan.failing and not plan.is_shown:
        text = "mmlab's calculation does not show this finding on the request below"
        yield b.Line("Not reproduced", f"{text}, so the script has no control and may pass.")
    elif plan and plan.finding and plan.is_example:
        text = "The script's request or settings were chosen by mmlab to bring the finding about."
        yield b.Line("An example", text)
    if script and len(script) > _LONGEST_LISTING:
        yield b.Line("To reproduce", "run report.py, which is too long to stand here. It sends:")
        if plan and plan.failing:
            yield request_block(plan.failing.request)
    elif script:
        yield b.Line("To reproduce", "save this as report.py and run it. It needs no other file.")
        yield b.Code(script.rstrip(), "python")
    elif contents.diagnosis and contents.diagnosis.request:
        yield request_block(contents.diagnosis.request)
    if plan and plan.finding and plan.control:
        yield b.Line("Control (passes by calculation)", plan.finding.fix)
    elif plan and plan.finding:
        yield b.Line("Advice (not checked)", plan.finding.fix)
    if plan and plan.finding and plan.harness:
        text = "report_no_gpu.py, in the report's .zip, runs the installed vLLM without the model."
        yield b.Line("With no GPU or weights", text)


def _details(result: Result, stated: str) -> list[b.Block]:
    """A result's view, without the sentence that the report has said already."""
    blocks = blocks_of(result)
    return [each for each in blocks if not (isinstance(each, b.Banner) and each.text == stated)]


def _evidence(found: Diagnosis, finding: Finding | None) -> Iterator[b.Block]:
    code, stated = (finding.code, finding.message) if finding else (None, "")
    others = [each for each in found.findings if each.code != code]
    if others:
        lines: list[b.Block] = [b.Line(f"{f.code} ({f.severity})", f.message) for f in others]
        yield b.Fold("Also found, and not what the script is about", lines)
    if found.trace and found.trace.verdict != "same":
        yield b.Fold("The prompt, token by token (calculated)", _details(found.trace, stated))
    if found.fit and found.fit.outcome != "ok":
        yield b.Fold("The budget (calculated)", _details(found.fit, found.fit.summary))
    yield from b.footer(found.basis)


def description_blocks(contents: Contents) -> Iterator[b.Block]:
    plan, found = contents.reproduction, contents.diagnosis
    finding = plan.finding if plan else None
    if plan and finding:
        if rest := finding.message.removeprefix(contents.title).strip():
            yield b.Line("Finding" if rest == finding.message else "In detail", rest)
        yield b.Line("Expected", _expected(finding))
        yield from _observed(finding, _real_run(contents, plan))
        for result in contents.results:
            if isinstance(result, Bisection):
                yield b.Line("Observed across releases", result.summary)
        yield from _upstream(finding, found)
    if plan:
        yield from _command(plan.given)
    yield from _script(contents)
    if found:
        yield from _evidence(found, finding)
    for result in contents.results:
        if result is not found:
            request = getattr(result, "request", None)
            is_new = request and not (plan and plan.failing and plan.failing.request == request)
            sent = [request_block(request)] if request and is_new and not found else []
            blocks = [*sent, *_details(result, finding.message if finding else "")]
            yield b.Fold(type(result).__name__, blocks, open=finding is None)

"""Calculations and real runs without the prompt's words, and with the same findings."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.analysis.memory import Memory
from mmlab.analysis.scan import Scan
from mmlab.analysis.verify import Verification
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.core.secrets import HIDDEN
from mmlab.core.trace import Trace
from mmlab.diagnosis.checks import faults_of
from mmlab.diagnosis.cures import workaround
from mmlab.diagnosis.neutral_text import TEXT_OPTIONS, NeutralText, is_neutral
from mmlab.reports.allowed import strings_of
from mmlab.simulate.prompt import choose_tools
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation

R = TypeVar("R", bound=Result)
_RECALCULATED = (
    "The prompt's words are replaced by neutral text of the same length, on which the calculation "
    "gives the same findings."
)
_NOT_RECALCULATED = (
    "The prompt's words are replaced by neutral text of about the same length. mmlab could not "
    "check that the findings hold for it."
)
_RAN_THE_ORIGINAL = (
    "vLLM ran the original prompt, whose words and ids are withheld. The neutral text that stands "
    "in for it here was not run."
)
_REPR = re.compile(r"""(?<!\w)(?:'[^'\n]*(?:'(?!\w)|…)|"[^"\n]*'[^"\n]*["…])""")
_QUOTE = re.compile(r"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*")""")
_WORD = re.compile(r"[^\W_]+")


def _needs_the_words(code: str | None) -> MmlabError:
    return MmlabError(
        f"The finding {code} changes when the prompt's words are replaced, so a report would not "
        "show it. Pass keep_text=True (--keep-text) to publish the words after you have read them."
    )


def _neutral(case: Case) -> tuple[NeutralText, Simulation | None]:
    """Return the replacement, and the neutral request's observation where mmlab can make one."""
    request, model = case.request, case.deployment.model
    assert request
    try:
        original = simulate(case)
    except MmlabError:
        return NeutralText(model), None
    if original.server.model.uncounted:
        return NeutralText(model), None
    neutral = NeutralText(model, choose_tools(original.server, case.tokenizer).tokenizer)
    observed = vary(original, neutral.request(request))
    if missing_tokens := original.total - observed.total:
        neutral.lengthen(missing_tokens)
        observed = vary(original, neutral.request(request))
    # What real vLLM said of the original is not known of the neutral text.
    before, after = (
        {code for code, fault in faults_of(each).items() if fault.how != "real vLLM"}
        for each in (original, observed)
    )
    if before != after:
        raise _needs_the_words(min(before ^ after))
    return neutral, observed


def _noted(result: R, *notes: str) -> R:
    assumptions = tuple(dict.fromkeys((*result.basis.assumptions, *notes)))
    return replace(result, basis=replace(result.basis, assumptions=assumptions))


def has_neutral_text(result: Result) -> bool:
    notes = (_RECALCULATED, _NOT_RECALCULATED, _RAN_THE_ORIGINAL)
    return any(note in result.basis.assumptions for note in notes)


def _trace(trace: Trace) -> Trace:
    tokenizer = "outline" if trace.tokenizer == "outline" else "auto"
    _, observed = _neutral(
        Case(trace.request, trace.deployment, fix=trace.fix, tokenizer=tokenizer)
    )
    if observed is None or observed.trace is None:
        raise MmlabError(
            "The trace cannot be calculated again without the prompt's words, since its model's "
            "files are not available. Pass keep_text=True to publish the words."
        )
    again = observed.trace
    if again.cause != trace.cause:
        raise _needs_the_words(trace.cause or again.cause)
    basis = trace.basis if again.tokenizer == trace.tokenizer else again.basis
    fix = workaround(observed) if trace.workaround else None
    return _noted(replace(again, basis=basis, workaround=fix), _RECALCULATED)


def _reworded(finding: Finding, before: Finding | None, after: Finding | None) -> Finding:
    """Return the finding with each sentence that depends on the words calculated again."""
    if before is None or after is None or finding.how == "log":
        return finding
    changes = {}
    for name in ("message", "fix", "evidence", "error"):
        given, old, new = (getattr(each, name) for each in (finding, before, after))
        if old != new:
            changes[name] = given.replace(old, new or "") if old and old in (given or "") else new
    return replace(finding, **changes)


def _diagnosis(diagnosis: Diagnosis, request: Request) -> Diagnosis:
    case = Case(request, diagnosis.deployment)
    neutral, observed = _neutral(case)
    neutral_request = neutral.request(request)
    before: dict[str, Finding] = {}
    after: dict[str, Finding] = {}
    with suppress(MmlabError):
        before, after = (
            {finding.code: finding for finding in diagnose_case(each, with_fit=False).findings}
            for each in (case, replace(case, request=neutral_request))
        )
    findings = []
    for finding in diagnosis.findings:
        passing = finding.passing
        if passing and passing.request is not request:
            passing = replace(passing, request=neutral.request(passing.request))
        elif passing:
            passing = replace(passing, request=neutral_request)
        reworded = _reworded(finding, before.get(finding.code), after.get(finding.code))
        findings.append(replace(reworded, passing=passing))
    trace = observed.trace if observed and diagnosis.trace else None
    replaced = replace(diagnosis, request=neutral_request, findings=tuple(findings), trace=trace)
    return _noted(replaced, _RECALCULATED if observed else _NOT_RECALCULATED)


def _verification(run: Verification) -> Verification:
    neutral, _ = _neutral(Case(run.request, run.deployment))
    # A disagreement on the ids must still show as one.
    measured_ids = () if "ids" in run.disagreements else None
    replaced = replace(
        run,
        request=neutral.request(run.request),
        measured=replace(run.measured, ids=measured_ids),
        calculated=replace(run.calculated, ids=None),
    )
    return _noted(replaced, _RAN_THE_ORIGINAL)


def _without_quotes(text: str) -> str:
    return _REPR.sub(lambda quote: quote[0] if is_neutral(quote[0]) else HIDDEN, text)


def without_text(result: Result) -> Result:
    """Return a calculation or a real run with neutral text, and any other result as it is."""
    match result:
        case Diagnosis(request=Request() as request):
            return _diagnosis(result, request)
        case Trace():
            return _trace(result)
        case Verification():
            return _verification(result)
        case Bisection():
            runs = tuple(map(_verification, result.runs))
            return _noted(replace(result, runs=runs), _RAN_THE_ORIGINAL)
        case Scan():  # it holds no prompts, but its messages may quote their tokens
            problems, items = (
                tuple(replace(row, detail=_without_quotes(row.detail)) for row in rows)
                for rows in (result.problems, result.items)
            )
            return replace(result, problems=problems, items=items)
        case Memory(other_fault=Finding() as fault):
            message = _without_quotes(fault.message)
            return replace(result, other_fault=replace(fault, message=message))
    return result


class PromptWords:
    """The words that were replaced, which an error or a message may quote all the same."""

    def __init__(self, results: list[Result]) -> None:
        texts: list[str] = []
        for result in results:
            for run in result.runs if isinstance(result, Bisection) else [result]:
                if isinstance(run, (Diagnosis, Trace, Verification)) and (request := run.request):
                    texts += strings_of(
                        [
                            request.prompt,
                            [part.text for part in request.parts],
                            [(message.role, message.extra) for message in request.messages],
                            [request.options.get(name) for name in TEXT_OPTIONS],
                        ]
                    )
        self._text = " ".join(_WORD.findall(" ".join(dict.fromkeys(texts)).lower()))

    def _holds(self, text: str) -> bool:
        return not is_neutral(text) and " ".join(_WORD.findall(text.lower())) in self._text

    def hide_in_message(self, text: str) -> str:
        """Hide quotes of the prompt in one of mmlab's sentences, also of one it could not read."""

        def hide(quote: re.Match[str]) -> str:
            is_prose = " " in quote[0] and not is_neutral(quote[0]) and "{" not in quote[0]
            return HIDDEN if is_prose or self._holds(quote[0]) else quote[0]

        return _REPR.sub(hide, text)

    def hide_in_error(self, text: str) -> str:
        """Hide the prompt's quoted words, long words and runs of three words in an error."""
        if not self._text:
            return text
        text = _QUOTE.sub(lambda quote: HIDDEN if self._holds(quote[0]) else quote[0], text)
        words = list(_WORD.finditer(text))
        hidden: set[int] = set()
        for at, word in enumerate(words):
            is_telling = len(word[0]) >= 6 or not word[0].isascii()
            if is_telling and self._holds(word[0]):
                hidden.add(word.start())
            run = words[at : at + 3]
            if len(run) == 3 and self._holds(" ".join(each[0] for each in run)):
                hidden.update(each.start() for each in run)
        return _WORD.sub(lambda word: HIDDEN if word.start() in hidden else word[0], text)

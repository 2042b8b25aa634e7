"""The diagnosis of a paste: its case's findings, and those that only the paste itself shows."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.core.case import Case, Flag
from mmlab.core.deployment import COUNTS, Deployment
from mmlab.core.errors import clip
from mmlab.core.finding import SEVERITIES, Finding, Passing, finding, not_checked
from mmlab.core.flags import long_flag, parsers
from mmlab.core.request import user_turn
from mmlab.diagnosis.unknown_flags import with_unknown_count
from mmlab.models.registry import full_name
from mmlab.read.contents import PROSE
from mmlab.read.flags import flag_name
from mmlab.read.prose import symptom_in
from mmlab.simulate.command_checks import Refusal, mended, refusals
from mmlab.simulate.request_checks import refused_parts
from mmlab.simulate.startup import LATER_FLAGS

_WORST_FIRST = ("fault", "warning", "not checked", "no fault found")
_NO_START = "vLLM does not start: "
_MOST_NAMED = 4
_PASTE_IT = "If it may matter, paste it with its values, as JSON or as a `vllm serve` command."
_SAY_IT = "Add the request, the `vllm serve` command and the server's log, where they are missing."


def _cure(flag: Flag, refusal: Refusal, deployment: Deployment) -> str:
    if refusal.meant is None:
        return f"Leave out {flag}." if refusal.is_name else f"Correct {flag}, or leave it out."
    if not flag.spelling.startswith("-"):
        return f"Write {refusal.meant.spelling} for {flag.spelling}."
    name, _ = flag_name(refusal.meant.spelling)
    if name == "model":
        return f"Write vllm serve {deployment.model}."
    value = deployment.flags().get(name)
    spelled = str(refusal.meant) if value is None else deployment.spell({name: value})
    if value is None and refusal.meant == flag:  # it could not be read, or is the default
        return f"Correct {flag}, or leave it out."
    return f"Write {spelled} in place of {flag}." if spelled else f"Leave out {flag}."


def _flag_finding(flag: Flag, refusal: Refusal, deployment: Deployment) -> Finding:
    release = deployment.vllm or parsers()[-1].release
    message = f"{_NO_START}{release} {refusal.why}"
    if not refusal.is_certain:
        message = f"vLLM {release} {refusal.why} It does not start, unless yours is another build."
    return finding(
        "flag-refused",
        message,
        "error" if refusal.is_certain else "warning",
        fix=_cure(flag, refusal, deployment),
        outcome="error" if refusal.is_certain else "ok",
    )


def _counts(flag: Flag, refusal: Refusal, case: Case) -> bool:
    if flag_name(flag.spelling)[0] in LATER_FLAGS:  # these have rules among the start-up checks
        return False
    if refusal.is_certain or not (case.log.failures or case.log.flags):
        return True
    # A server that wrote a log took its flags, unless the log says otherwise of this one.
    said = " ".join(str(each.chain[0]) for each in case.log.failures)
    return _is_named(flag, said)


def _is_named(flag: Flag, text: str) -> bool:
    return flag.spelling.partition(".")[0].replace("_", "-") in text.replace("_", "-")


def _check_flags(case: Case) -> tuple[Case, dict[Flag, Finding]]:
    """The case as it was meant, so that the other checks and their fixes go on from there."""
    deployment, unread = case.deployment, case.reading.unread
    refused = [each for each in refusals(case.reading, deployment.vllm) if _counts(*each, case)]
    for flag, refusal in refused:
        deployment = mended(deployment, flag, refusal.meant)
        name = long_flag(flag_name(flag.spelling)[0])
        unread = tuple(each for each in unread if not each.startswith(f"the flag {name}."))
    findings = {flag: _flag_finding(flag, refusal, deployment) for flag, refusal in refused}
    reading = replace(case.reading, unread=unread)
    return replace(case, deployment=deployment, reading=reading), findings


def _with_refusals(found: Diagnosis, refused: dict[Flag, Finding]) -> tuple[Finding, ...]:
    """The refused flags as one finding, joined with the log's if that is about one of them."""
    ours = sorted(refused.values(), key=lambda each: SEVERITIES.index(each.severity))
    first, *more = dict.fromkeys(each.message for each in ours[:_MOST_NAMED])
    whole = replace(
        ours[0],
        message=" ".join([first, *(each.removeprefix(_NO_START) for each in more)]),
        evidence=f"The command has {', '.join(map(str, list(refused)[:_MOST_NAMED]))}.",
        fix=" ".join(dict.fromkeys(each.fix for each in ours[:_MOST_NAMED])),
    )
    for logged in (each for each in found.errors if each.code == "flag-refused"):
        if "log" in logged.how and any(_is_named(flag, logged.evidence) for flag in refused):
            if whole.severity != "error":  # the release is not known, so the log says more
                return found.findings
            joined = replace(logged, message=whole.message, fix=whole.fix, how="calculated and log")
            return tuple(joined if each is logged else each for each in found.findings)
    if not found.errors and "Correct" not in whole.fix and len(ours) <= _MOST_NAMED:
        passing = Passing(found.request or user_turn("Hello"), found.deployment)
        whole = replace(whole, passing=passing)
    return _placed(found.findings, whole)


def _other_model(case: Case) -> Iterator[Finding]:
    asked, served = case.request and case.request.model, case.reading.served_names
    if not asked or not served or case.deployment.offline or any("$" in e for e in served):
        return
    if full_name(asked) not in map(full_name, served):
        yield finding(
            "model-not-served",
            f"The request asks for {clip(asked)}, and the command serves {clip(served[0])}. "
            "vLLM answers such a request with HTTP 404.",
            "warning",
            fix=f'Send "model": "{served[0]}", or serve with --served-model-name {asked}.',
        )


def _mistral_format(case: Case, found: Diagnosis) -> Iterator[Finding]:
    """From 0.12.0, consolidated weights in a repository choose Mistral's own tokenizer."""
    deployment, model = found.deployment, found.deployment.model
    is_early = re.match(r"v?0\.(?:\d|1[01])\.", deployment.vllm or "")
    if is_early or deployment.other_flags.get("tokenizer_mode", "auto") != "auto":
        return
    if os.path.isdir(model):
        has_them = any(name.startswith("consolidated") for name in os.listdir(model))
    else:
        has_them = model.lower().startswith("mistralai/")
    if has_them and case.request:
        yield not_checked(
            "the prompt. For a repository with consolidated weights, vLLM takes Mistral's own "
            "tokenizer, and mmlab follows the Hugging Face format.",
            fix="To use the format that mmlab checked, serve with --tokenizer-mode hf "
            "--config-format hf --load-format hf.",
        )


def _placed(findings: tuple[Finding, ...], new: Finding) -> tuple[Finding, ...]:
    """A refused flag stops the start, so only what a log shows comes before it."""

    def stays_ahead(old: Finding) -> bool:
        if old.hypothetical:
            return False
        if old.severity != new.severity:
            return SEVERITIES.index(old.severity) < SEVERITIES.index(new.severity)
        return new.code != "flag-refused" or ("log" in old.how and "log" not in new.how)

    at = next((at for at, old in enumerate(findings) if not stays_ahead(old)), len(findings))
    return (*findings[:at], new, *findings[at:])


def _diagnosed(typed: Case, with_fit: bool) -> Diagnosis:
    case, refused = _check_flags(typed)
    found, reading = diagnose_case(case, with_fit), case.reading
    for name in reading.unknown_flags.keys() & set(COUNTS):
        found = with_unknown_count(found, case, name)
    unknown = [
        f"{long_flag(name)}, whose value {clip(what)} is not in the paste. The default is "
        "assumed, and the commands shown here leave it out."
        for name, what in reading.unknown_flags.items()
    ]
    reading = replace(reading, unread=(*unknown, *reading.unread))
    added = [*refused_parts(case, found.deployment.vllm), *_other_model(case)]
    added += _mistral_format(case, found)
    added += [not_checked(what, fix=_PASTE_IT) for what in reading.unread if what != PROSE]
    if PROSE in reading.unread and not found.errors and not refused:
        added.append(not_checked(PROSE, fix=_SAY_IT))
    findings = found.findings
    if refused:
        findings = _with_refusals(found, refused)
        flags = typed.deployment.other_flags  # as they were typed, for a report to show
        as_typed = replace(typed.deployment, model=found.deployment.model, other_flags=flags)
        found = replace(found, deployment=as_typed)
    for each in added:
        if each.code == "not-checked" or each.code not in [old.code for old in findings]:
            findings = _placed(findings, each)
    basis = replace(found.basis, assumptions=(*reading.assumed, *found.basis.assumptions))
    return replace(found, basis=basis, findings=findings, reading=reading)


def diagnose_paste(case: Case, with_fit: bool = True) -> Diagnosis:
    """Of a paste's several requests and commands, the first that fares worst."""
    symptom = case.symptom or symptom_in(case.prose)
    every = [_diagnosed(replace(each, symptom=symptom), with_fit) for each in (case, *case.others)]
    worst = min(every, key=lambda each: (_WORST_FIRST.index(each.status), -_confirmed(each)))
    if len(every) == 1:
        return worst
    note = (
        f"The paste's requests and commands make {len(every)} cases. All were checked, and this "
        f"is number {every.index(worst) + 1}, which fares worst."
    )
    return replace(worst, basis=replace(worst.basis, assumptions=(note, *worst.basis.assumptions)))


def _confirmed(found: Diagnosis) -> int:
    """A case in which the calculation explains the log is the one that the log is about."""
    return sum(each.how.endswith(" and log") for each in found.errors)

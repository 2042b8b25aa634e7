"""Checks a serve command: each flag, value, variable, version and GPU that it gives.

A piece is checked, or is listed in facts/flag_effects.toml as unable to change the verdict, or is
named in a not-checked finding.
"""

from collections.abc import Iterator
from dataclasses import replace

from mmlab.core.case import Case, Flag
from mmlab.core.deployment import VARIABLES, Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Change, Finding, not_checked
from mmlab.core.flags import all_specs, cannot_matter, long_flag, parsers, parsers_for, read_value
from mmlab.core.messages import Text, say
from mmlab.core.releases import NEWEST, RELEASES, Release, find_release, is_recorded, vllm_version
from mmlab.read.flags import flag_name, launch_of, settings_of
from mmlab.simulate.command.features import check_features, unread_media_flags, usual_parsers
from mmlab.simulate.command.flags import check_flags, missing_flag, refused_value
from mmlab.simulate.command.parallelism import check_parallelism
from mmlab.simulate.command.quantization import check_quantization
from mmlab.simulate.command.refusal import refusal, short
from mmlab.simulate.command.syntax import Mistake, has_value, mistakes
from mmlab.simulate.command.variables import check_variables, refused_variable
from mmlab.simulate.command.versions import check_versions
from mmlab.simulate.server import Server


def _as_meant(deployment: Deployment, mistake: Mistake) -> Deployment:
    """Return the deployment as if the flag had been typed as it was meant, or not at all."""
    if mistake.meant == mistake.flag:
        return deployment
    deployment = deployment.without(flag_name(mistake.flag.spelling)[0])
    try:
        settings = settings_of([mistake.meant] if mistake.meant else [])
        return launch_of(settings).deployment.with_defaults_from(deployment)
    except MmlabError:  # a mistyped --model without its value
        return deployment


def _correction(mistake: Mistake, deployment: Deployment) -> Text | None:
    """Return the step that corrects a mistake, where it is clear what was meant."""
    flag, meant = mistake.flag, mistake.meant
    is_keyword = not flag.spelling.startswith("-")
    if meant is None:
        return say("command.leave-out", flag=flag.spelling) if is_keyword else None
    if is_keyword:
        return say("command.write", meant=meant.spelling, typed=flag.spelling)
    name, _ = flag_name(meant.spelling)
    if name == "model":
        return say("command.write-model", model=deployment.model)
    value = read_value(deployment.flags().get(name))
    if value is None and meant != flag:  # its value is the default, or is not in the paste
        return say("command.write", meant=short(meant), typed=short(flag))
    is_broken_json = isinstance(value, str) and value.startswith("{")
    if value is None or is_broken_json:
        return None
    if words := deployment.spell({name: value}):
        return say("command.write", meant=words, typed=short(flag))
    return say("command.leave-out", flag=short(flag))


def _mistake_finding(mistake: Mistake, deployment: Deployment, is_certain: bool) -> Finding:
    spelling = mistake.flag.spelling
    details = {"evidence": say("command.typed", flag=short(mistake.flag))}
    if mistake.is_unknown and spelling.startswith("-"):
        details["error"] = say("vllm.unknown-flag", flag=spelling)
    step = _correction(mistake, deployment)
    if step is None:
        details["fix"] = say("command.correct-it", flag=spelling)
    changes = [Change(step)] if step else []  # the deployment has the change already
    return refusal("flag-refused", mistake.why, *changes, is_certain=is_certain, **details)


def _cannot_exist(mistake: Mistake, case: Case) -> bool:
    """Return whether an unknown name is a misspelling, or a keyword, which no plugin can add."""
    is_keyword = case.reading.launcher == "LLM" and mistake.flag.spelling not in all_specs()
    return bool(mistake.meant) or (is_keyword and is_recorded(case.deployment.vllm))


def _check_syntax(case: Case) -> tuple[Deployment, dict[str, Finding]]:
    """Return the deployment as it was meant, and the findings of the parser by flag."""
    deployment, reading, findings = case.deployment, case.reading, {}
    is_in_table = RELEASES[0].version <= vllm_version(deployment.vllm) <= NEWEST.version
    possible = parsers_for(deployment.vllm) if deployment.vllm else parsers()
    for mistake in mistakes(reading.flags, reading.launcher, parsers_for(deployment.vllm)):
        if mistake.is_unknown and not (is_in_table and _cannot_exist(mistake, case)):
            continue  # check_deployment names it, for whichever release a fix tries
        is_certain = is_in_table and any(mistakes([mistake.flag], reading.launcher, possible))
        deployment = _as_meant(deployment, mistake)
        name, _ = flag_name(mistake.flag.spelling)
        findings[name] = _mistake_finding(mistake, deployment, is_certain)
    return deployment, findings


def _field_finding(flag: Flag, deployment: Deployment, release: Release) -> Finding | None:
    """Return the finding for a typed flag whose value the deployment has changed or left out."""
    name, _ = flag_name(flag.spelling)
    if name in deployment.other_flags or name not in all_specs():
        return None
    flags = deployment.flags()
    if name not in flags and (missing := missing_flag(name, deployment, release)):
        return missing
    if len(flag.values) != 1 or not has_value(flag):
        return None
    is_word = flag.spelling.startswith("-") and all_specs()[name].choices
    is_left_out = name not in flags and name not in deployment.typed_flags
    value = flag.values[0] if is_word or is_left_out else flags.get(name)
    return refused_value(name, value, deployment, release)


def _check_fields(case: Case, findings: dict[str, Finding]) -> Deployment:
    """Add the findings for what has a field in the deployment, and return it without those."""
    deployment, (release, _) = case.deployment, find_release(case.deployment.vllm)
    for flag in case.reading.flags:
        name, _ = flag_name(flag.spelling)
        if name not in findings and (refused := _field_finding(flag, deployment, release)):
            findings[name] = refused
            deployment = deployment.without(name)
    for name in VARIABLES.values():
        value = None if name in deployment.environment else case.reading.environment.get(name)
        if refused := refused_variable(name, value, deployment, release):
            findings[name] = refused
    return deployment


def _unchecked_values(case: Case, refused: set[str]) -> Iterator[Finding]:
    """Yield the flags whose values are not in the paste or cannot be read."""
    for name, what in case.reading.unknown_flags.items():
        if name not in refused and not cannot_matter(name, f"${what}"):
            reason = say("command.value-unknown", flag=long_flag(name), value=short(what))
            yield not_checked(reason, fix=say("command.give-the-value"))
    for name, why in case.unreadable_flags.items():
        if name not in refused:
            reason = say("command.value-unreadable", flag=long_flag(name), why=why)
            yield not_checked(reason, fix=say("command.correct-it", flag=long_flag(name)))


def check_command(case: Case) -> Case:
    """Return the case as it was meant, with the findings of its flags as they were typed.

    This needs no model. What depends on the release alone is left to `check_deployment`.
    """
    deployment, findings = _check_syntax(case)
    case = replace(case, deployment=deployment)
    if vllm_version(deployment.vllm) >= RELEASES[0].version:
        case = replace(case, deployment=_check_fields(case, findings))
    unchecked = _unchecked_values(case, set(findings))
    return replace(case, input_findings=(*case.input_findings, *findings.values(), *unchecked))


def check_deployment(server: Server) -> list[Finding]:
    """Return what stops a server from starting, and what of its settings was not checked."""
    deployment, release = server.deployment, server.release
    tool_parser = None
    if "enable_auto_tool_choice" in deployment.other_flags:
        tool_parser = next(iter(usual_parsers(server, "tool_call_parser")), None)
    for name in unread_media_flags(server):  # check_features reports them
        deployment = deployment.without(name)
    return [
        *check_flags(deployment, release, tool_parser),
        *check_variables(deployment, release),
        *check_versions(server),
        *check_parallelism(server),
        *check_quantization(server),
        *check_features(server),
    ]

"""Checks a deployment's flags against its release, each alone and in pairs. No model is needed."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.facts import read_facts
from mmlab.core.finding import Finding, not_checked
from mmlab.core.flags import (
    all_specs,
    has_flag,
    listings,
    long_flag,
    parsers,
    parsers_for,
    read_value,
    unlisted,
)
from mmlab.core.messages import Text, join, say
from mmlab.core.release_facts import fact
from mmlab.core.releases import Release, is_recorded
from mmlab.simulate.command.refusal import (
    leave_out,
    listed,
    nearest,
    refusal,
    serve_with,
    short,
    spelled,
    unchecked_effect,
    use_release,
)
from mmlab.simulate.command.values import bad_value, releases_in_words

PLUGINS = {"tool_call_parser": "tool_parser_plugin", "reasoning_parser": "reasoning_parser_plugin"}


def setting(flags: Mapping[str, Any], path: str) -> Any:
    """Return the value of a flag, or of a key of its JSON as in "speculative_config.method"."""
    name, *keys = path.split(".")
    value = read_value(flags.get(name))
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_on(flags: Mapping[str, Any], term: str) -> bool:
    """Return whether a term of facts/flag_rules.toml holds."""
    path, _, wanted = term.partition("=")
    value = setting(flags, path)
    if wanted:
        return bool(value == wanted)
    if path.endswith("_parallel_size") and value == 1:
        return False
    return value is not False and value not in (None, "", [], {})


def _is_read(flags: Mapping[str, Any], name: str) -> bool:
    """Return whether vLLM looks at a flag after its parser has."""
    if PLUGINS.get(name) in flags:  # which adds names of its own
        return False
    switch = read_facts("flag_rules.toml")["only_with"].get(name)
    return switch is None or _is_on(flags, switch)


def _releases_with(name: str, is_keyword: bool) -> list[str]:
    return [
        parser.release
        for parser in parsers()
        if name in parser.specs or (is_keyword and name in parser.keywords)
    ]


def missing_flag(name: str, deployment: Deployment, release: Release) -> Finding | None:
    """Return the finding for a flag that another release has and this one lacks."""
    vllm, is_keyword = deployment.vllm, deployment.offline
    if has_flag(name, vllm) or (is_keyword and any(name in p.keywords for p in parsers_for(vllm))):
        return None
    # Before it had a flag of its own, -O3 set the level of --compilation-config.
    if name == "optimization_level" or not (having := _releases_with(name, is_keyword)):
        return None
    flag = long_flag(name)
    lacks = say("command.no-such-flag", release=vllm or release.name, flag=flag)
    return refusal(
        "flag-refused",
        join((lacks, releases_in_words(having, release))),
        leave_out(name),
        is_certain=is_recorded(vllm) or len(parsers_for(vllm)) > 1,
        error=say("vllm.unknown-flag", flag=flag),
    )


def refused_value(
    name: str, value: Any, deployment: Deployment, release: Release
) -> Finding | None:
    """Return the finding for a value that the release refuses."""
    bad = bad_value(name, value, release, _is_read(deployment.other_flags, name))
    if bad is None:
        return None
    changes = [] if bad.meant is None else [serve_with(deployment, **{name: bad.meant})]
    if bad.other_release:
        changes.append(use_release(bad.other_release))
    details = {} if changes else {"fix": say("command.correct-it", flag=long_flag(name))}
    code = "quantization-unsupported" if name == "quantization" else "flag-refused"
    is_certain = bad.is_certain and (is_recorded(deployment.vllm) or not bad.other_release)
    return refusal(code, bad.why, *changes, is_certain=is_certain, **details)


def _term(term: str) -> str:
    """Return a term of facts/flag_rules.toml as it is typed."""
    path, _, value = term.partition("=")
    return f"{spelled(path)} {value}".strip()


def _flag_of(term: str) -> str:
    return term.partition("=")[0].partition(".")[0]


def _rules(kind: str, flags: Mapping[str, Any], release: Release) -> Iterator[dict[str, Any]]:
    """Yield the release's rules of one kind whose first flag is on."""
    for rule in read_facts("flag_rules.toml")[kind]:
        name = _flag_of(rule["flag"])
        is_on = name in flags and _is_on(flags, rule["flag"]) and _is_read(flags, name)
        if is_on and ("error" not in rule or fact("errors", rule["error"], release)):
            yield rule


def _needed(rule: dict[str, str], deployment: Deployment, tool_parser: str | None) -> Finding:
    """Return the finding for a missing flag, with a change if its value is clear."""
    why = say("command.needs", flag=_term(rule["flag"]), other=_term(rule["other"]))
    name, _, wanted = rule["other"].partition("=")
    value: Any = tool_parser if name == "tool_call_parser" else wanted
    if name in all_specs() and all_specs()[name].values == "none":
        value = True
    if value:
        return refusal("flag-missing", why, serve_with(deployment, **{name: value}))
    return refusal("flag-missing", why, fix=say("command.add-it", other=_term(rule["other"])))


def _pair_findings(
    flags: Mapping[str, Any], deployment: Deployment, release: Release, tool_parser: str | None
) -> Iterator[Finding]:
    unknown = deployment.typed_flags.keys() - flags.keys()  # given, with a value that is not here
    for rule in _rules("needs", flags, release):
        if not _is_on(flags, rule["other"]) and _flag_of(rule["other"]) not in unknown:
            yield _needed(rule, deployment, tool_parser)
    for rule in _rules("excludes", flags, release):
        if _is_on(flags, rule["other"]):
            terms = {"flag": _term(rule["flag"]), "other": _term(rule["other"])}
            why = say("command.excludes", release=release.name, **terms)
            yield refusal("flag-refused", why, leave_out(_flag_of(rule["flag"])))
    for rule in _rules("at_most", flags, release):
        value, most = setting(flags, rule["flag"]), setting(flags, rule["other"])
        if most is None and rule["other"] not in unknown:
            most = rule.get("default")
        if isinstance(value, int) and isinstance(most, int) and value > most:
            terms = {"flag": _term(rule["flag"]), "other": _term(rule["other"])}
            why = say("command.above-other", value=value, most=most, **terms)
            yield refusal("flag-refused", why, fix=say("command.correct-it", flag=terms["flag"]))


def _exists(name: str, deployment: Deployment) -> bool:
    return name in all_specs() or bool(_releases_with(name, deployment.offline))


def _unlisted_pieces(name: str, value: Any) -> list[Text]:
    """Return the parts of a flag that mmlab does not check, with a value that is the reason."""
    return [
        join((spelled(path), short(inner) if path in listings() and inner is not True else None))
        for path, inner in unlisted(name, value).items()
    ]


def unlisted_flags(deployment: Deployment, release: Release) -> Finding | None:
    """Return the finding for the flags that the release takes, and whose effect is not known."""
    pieces = [
        piece
        for name, value in deployment.flags().items()
        if (pieces_of_flag := _unlisted_pieces(name, value))
        and _exists(name, deployment)
        and not missing_flag(name, deployment, release)
        and not refused_value(name, value, deployment, release)
        for piece in pieces_of_flag
    ]
    return unchecked_effect(say("command.unlisted", pieces=listed(pieces))) if pieces else None


def check_flags(deployment: Deployment, release: Release, tool_parser: str | None) -> list[Finding]:
    """Return what the release refuses of the flags, and those whose effect mmlab does not know.

    `tool_parser` is the one to suggest for the model.
    """
    findings, present = [], {}
    for name, value in deployment.flags().items():
        if missing := missing_flag(name, deployment, release):
            findings.append(missing)
            continue
        present[name] = value
        if refused := refused_value(name, value, deployment, release):
            findings.append(refused)
        elif not _exists(name, deployment):
            what = say("command.unknown-flag", flag=long_flag(name), release=release.name)
            near = nearest(long_flag(name), tuple(parsers_for(release.name)[0].spellings))
            fix = say("command.did-you-mean", name=near) if near else say("command.check-spelling")
            findings.append(not_checked(what, fix=fix))
    if deployment.other_flags:
        findings += _pair_findings(present, deployment, release, tool_parser)
    if unknown := unlisted_flags(deployment, release):
        findings.append(unknown)
    return findings

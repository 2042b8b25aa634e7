"""Checks a server's environment variables against its release."""

from collections.abc import Iterator

from mmlab.core.deployment import VARIABLES, Deployment
from mmlab.core.finding import Change, Finding, not_checked
from mmlab.core.flags import cannot_matter, listings, unlisted
from mmlab.core.messages import Text, join, say
from mmlab.core.release_facts import fact, names_in, releases_with
from mmlab.core.releases import Release, is_recorded
from mmlab.simulate.command.refusal import listed, nearest, refusal, short, unchecked_effect
from mmlab.simulate.command.values import releases_in_words, wrong_form

BACKEND = "VLLM_ATTENTION_BACKEND"
_READERS = {"int": int, "float": float}


def variable(deployment: Deployment, name: str) -> str | None:
    """Return a variable's value, or None if it is not set or its value is not in the paste."""
    template = deployment.environment.get(name)
    if template is None or "$" in template.replace("$$", ""):
        return None
    return template.replace("$$", "$")


def _why_refused(name: str, value: str, release: Release) -> Text | None:
    kind = fact("variables", name, release)
    if kind == "refused":
        return say("command.removed-variable", release=release.name, variable=name)
    if kind and name == BACKEND and release.v0 != "runs":  # earlier releases ignore other names
        kind = list(names_in("names attention_backend", release))
    if isinstance(kind, list):
        why = say("command.not-a-choice", release=release.name, flag=name, value=short(value))
        return None if value in kind else join((why, say("command.choices", choices=listed(kind))))
    try:
        _READERS.get(kind, str)(value)
    except ValueError:
        expected = say("command.whole-number") if kind == "int" else say("command.number")
        return wrong_form(name, value, expected, release.name)
    return None


def _not_read(name: str, release: Release) -> Finding:
    """Return the finding for a VLLM_ variable that the release does not have."""
    what = say("command.unknown-variable", variable=name, release=release.name)
    if having := releases_with("variables", name):
        what = join((what, releases_in_words([other.name for other in having], release)))
    elif near := nearest(name, names_in("variables", release)):
        return not_checked(what, fix=say("command.did-you-mean", name=near))
    return not_checked(what, fix=say("command.unset-it", variable=name))


def unset(deployment: Deployment, name: str) -> Change:
    """Return the change that removes a variable."""
    others = {other: value for other, value in deployment.environment.items() if other != name}
    fields = {field: None for field, variable_name in VARIABLES.items() if variable_name == name}
    return Change(say("command.unset", variable=name), {"environment": others} | fields)


def refused_variable(
    name: str, value: str | None, deployment: Deployment, release: Release
) -> Finding | None:
    """Return the finding for a value on which the release fails when it reads the variable."""
    if value is None or not (why := _why_refused(name, value, release)):
        return None
    is_certain = is_recorded(deployment.vllm)
    return refusal("flag-refused", why, unset(deployment, name), is_certain=is_certain)


def check_variables(deployment: Deployment, release: Release) -> Iterator[Finding]:
    """Yield what the release refuses of the variables, and those that mmlab does not check."""
    if deployment.use_v1 is False and release.v0 == "refused":
        why, change = say("command.no-v0", release=release.name), unset(deployment, "VLLM_USE_V1")
        yield refusal("flag-refused", why, change, error="AssertionError")
    pieces = []
    for name in deployment.environment:
        value = variable(deployment, name)
        is_missing = name.startswith("VLLM_") and not fact("variables", name, release)
        if refused := refused_variable(name, value, deployment, release):
            yield refused
        elif is_missing and not cannot_matter(name, value or "") and name != "VLLM_USE_V1":
            yield _not_read(name, release)
        elif unlisted(name, deployment.environment[name]):
            pieces.append(f"{name}={short(value)}" if value and name in listings() else name)
        elif value is None and name in (BACKEND, *VARIABLES.values()):  # its value decides
            pieces.append(name)
    if pieces:
        yield unchecked_effect(say("command.unlisted", pieces=listed(pieces)))

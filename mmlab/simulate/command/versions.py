"""Checks the versions of vLLM and transformers, and the GPU, against each other and the model."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Change, Finding, not_checked
from mmlab.core.messages import join, say
from mmlab.core.release_facts import fact, releases_with
from mmlab.core.releases import NEWEST, RELEASES, is_recorded, transformers_rules, vllm_version
from mmlab.models.model import Model
from mmlab.models.registry import find_model
from mmlab.simulate.command.refusal import refusal, short, use_release
from mmlab.simulate.server import Server, releases_for


def _too_new(model: Model, vllm: str | None) -> Finding | None:
    """Return the finding for a model that a later release added. A nightly may already have it."""
    architecture, version = model.architecture, vllm_version(vllm)
    having = releases_with("architectures", architecture)
    if not having or having[0] is RELEASES[0] or version.is_prerelease:
        return None
    if version >= having[0].version:
        return None
    is_new_family = model.family.has_formula and version < releases_for(model)[0].version
    title = model.family.title if is_new_family else architecture
    first = having[0].name
    why = say("command.model-added-later", release=vllm, model=title, first=first)
    upgrade = replace(use_release(first), text=say("command.upgrade-to", release=first))
    # Without a class of its own, vLLM may still run a model through transformers.
    return refusal("model-unsupported", why, upgrade, is_certain=model.family.has_formula)


def unsupported_model(deployment: Deployment) -> Finding | None:
    """Return the finding that the release is older than the model, if it is."""
    try:
        return _too_new(find_model(deployment.model), deployment.vllm)
    except MmlabError:
        return None


def _model_findings(server: Server) -> Iterator[Finding]:
    architecture = server.model.architecture
    if fact("architectures", architecture, server.release) == ["refused"]:
        having = releases_with("architectures", architecture)
        last = [r for r in having if fact("architectures", architecture, r) != ["refused"]]
        why = say("command.model-removed", release=server.release.name, model=architecture)
        changes = [use_release(release.name) for release in last[-1:]]
        is_certain = bool(server.deployment.vllm)
        yield refusal("model-unsupported", why, *changes, is_certain=is_certain)
    elif too_new := _too_new(server.model, server.deployment.vllm):
        yield too_new


def _is_in(version: Version, versions: str) -> bool:
    from packaging.specifiers import SpecifierSet  # slow to import, and often not needed

    return bool(versions) and SpecifierSet(versions).contains(version.base_version)


def _transformers_findings(server: Server, version: Version) -> Iterator[Finding]:
    release, family, rules = server.release, server.model.family, transformers_rules(version)
    required = fact("requires", "transformers", release)
    values = {"release": release.name, "version": str(version)}
    if family.has_formula and family.key not in rules.families:
        why = say("command.transformers-lacks-model", version=str(version), model=family.title)
        yield refusal("model-unsupported", why, fix=say("command.upgrade-transformers"))
    elif not server.deployment.vllm:
        pass  # each version of transformers suits some release
    elif _is_in(version, release.breaks_with_transformers):
        allowed = f"{required},<{release.breaks_with_transformers.removeprefix('>=')}"
        change = Change(say("command.install-transformers", range=allowed), {"transformers": None})
        yield refusal("version-mismatch", say("command.transformers-breaks", **values), change)
    elif not _is_in(version, required) and not _is_in(version, release.also_runs_with_transformers):
        why = say("command.transformers-range", range=required, **values)
        change = Change(say("command.install-transformers", range=required), {"transformers": None})
        # pip only warns of this, and vLLM often runs with another minor version all the same.
        is_other_major = version.major != Version(release.transformers).major
        is_certain = is_other_major and is_recorded(server.deployment.vllm)
        yield refusal("version-mismatch", why, change, is_certain=is_certain)
    if not rules.is_known:
        what = say("command.transformers-newer", version=str(version))
        yield not_checked(what, fix=say("command.verify"))


def unknown_release(server: Server) -> Finding | None:
    """Return the finding for a version of vLLM that is not in the table."""
    version = server.deployment.vllm
    if not version or is_recorded(version):
        return None
    values = {"version": version, "release": server.release.name}
    if vllm_version(version) > NEWEST.version:
        what = say("command.release-newer", **values)
    else:
        what = say("command.release-unknown", **values)
    return not_checked(what, fix=join((say("command.check-version"), say("command.verify"))))


def check_versions(server: Server) -> Iterator[Finding]:
    """Yield versions that do not go together, and a release or a GPU that mmlab does not know."""
    deployment, release = server.deployment, server.release
    if unknown := unknown_release(server):
        yield unknown
    if deployment.gpu and not server.known_gpu:
        what = say("command.gpu-unknown", gpu=short(deployment.gpu))
        yield not_checked(what, fix=say("command.name-the-gpu"))
    elif server.gpu.capability >= (10, 0) and not release.runs_on_blackwell:
        what = say("command.gpu-too-new", gpu=server.gpu.name, release=release.name)
        yield not_checked(what, fix=say("command.upgrade-vllm"))
    if server.transformers:
        yield from _transformers_findings(server, server.transformers)
    yield from _model_findings(server)

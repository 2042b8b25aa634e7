"""The checks of a request that come before its prompt is built."""

from collections.abc import Iterator

from mmlab.core.case import Case
from mmlab.core.errors import NotCovered
from mmlab.core.finding import Change, Finding, finding, not_checked
from mmlab.core.messages import join, say
from mmlab.core.releases import RELEASES, Release, find_release
from mmlab.core.request import Request
from mmlab.simulate.request.api import request_api, request_table
from mmlab.simulate.request.fields import check_fields, uses_llm_class
from mmlab.simulate.request.http import check_http, check_model_name
from mmlab.simulate.request.media import check_media, check_media_sources
from mmlab.simulate.request.names import check_names
from mmlab.simulate.request.structured_outputs import check_structured_outputs
from mmlab.simulate.request.tool_calls import check_tools
from mmlab.simulate.server import Server


def _nearest_release(vllm: str | None) -> Release:
    try:
        return find_release(vllm)[0]
    except NotCovered:  # older than any that mmlab knows, which the verdict says
        return RELEASES[0]


def check_client(case: Case, request: Request) -> Iterator[Finding]:
    """Yield the faults in how a request is written and sent. This needs no model."""
    release = _nearest_release(case.deployment.vllm)
    if case.client.route == "http":
        yield from check_http(case, request, release)
    yield from check_model_name(case, request)
    yield from check_names(case, request, release)
    yield from check_structured_outputs(request, release)
    yield from check_media_sources(request)


def _check_template_fields(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    kwargs, deployment = request.option("chat_template_kwargs"), server.deployment
    templates = (request.options.get("chat_template"), kwargs.pop("chat_template", None))
    harmless = request_table()["template"]["harmless_kwargs"] if kwargs else ()
    if unknown := [name for name in kwargs if name not in harmless]:
        what = say("request.template-kwargs", names=join(unknown, ", "))
        yield not_checked(what, fix=say("request.try-without"))
    if templates == (None, None):
        return
    is_trusted = deployment.offline or deployment.other_flags.get("trust_request_chat_template")
    needs_trust = "chat_template_needs_trust" in request_api(server.release).rules
    if needs_trust and case.knows_flags and not is_trusted:
        message = say("request.untrusted-template", release=server.release.name)
        change = Change(say("request.trust-template"), {"trust_request_chat_template": True})
        yield finding("flag-missing", message, outcome="rejected", changes=(change,))
    yield not_checked(say("request.own-template"))


def _check_media_kwargs(request: Request, server: Server) -> Iterator[Finding]:
    deployment, release = server.deployment, server.release
    given = [name for name in ("mm_processor_kwargs", "media_io_kwargs") if request.option(name)]
    is_trusted = deployment.trust_request_mm_kwargs or uses_llm_class(request, server)
    if given and release.has_trust_kwargs_flag and not is_trusted:
        message = say("request.untrusted-kwargs", release=release.name, name=given[0])
        error = say("vllm.untrusted-kwargs", name=given[0])
        yield finding("request-kwargs-refused", message, outcome="rejected", error=error)
    if given and (unknown := server.family.unknown_settings(request.processor_kwargs)):
        yield not_checked(say("request.processor-settings", names=join(unknown, ", ")))
    # The settings for video are followed, and checked where the frames are sampled.
    by_modality = deployment.media_io_kwargs | request.option("media_io_kwargs")
    if unknown := [name for name in by_modality if name != "video"]:
        yield not_checked(say("request.loader-settings", names=join(unknown, ", ")))


def check_request(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    """Yield what this server rejects in a request, in the order in which vLLM checks it.

    Every simulation calls this, so it leaves to `check_client` all that no flag can change.
    """
    yield from check_fields(request, server)
    yield from check_tools(case, request, server)
    yield from _check_template_fields(case, request, server)
    yield from _check_media_kwargs(request, server)
    yield from check_media(case, request, server)
    if kinds := request.unjudged:
        yield not_checked(say("request.parts-not-followed", kinds=join(kinds, ", ")))

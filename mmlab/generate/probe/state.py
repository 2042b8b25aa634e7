"""Tells a server's state from an observation. docs/probe.md has the rules as a table."""

import math
from typing import Any, Literal, NamedTuple

from mmlab.core.finding import Finding, Severity, finding, not_checked
from mmlab.core.known_errors import recognise
from mmlab.core.messages import Text, counted, say
from mmlab.diagnosis.logs import FULL_KV_CACHE
from mmlab.generate.probe.counters import Counters, has_advanced, has_gone_back, last_advance
from mmlab.generate.probe.server import Sent
from mmlab.generate.probe.watch import Observation, silence_that_means_frozen

State = Literal["healthy", "overloaded", "frozen", "starved", "unknown"]
_BUSY_STATUSES = (429, 503)
_TIMEOUT_STATUSES = (408, 504)


class Judgement(NamedTuple):
    state: State
    finding: Finding | None = None


def gauges_of(reading: Counters) -> Text:
    return say(
        "probe.gauges", running=reading.running, waiting=reading.waiting, kv=reading.kv_cache_usage
    )


def _unknown(what: Text, next_step: Text) -> Judgement:
    return Judgement("unknown", not_checked(what, fix=next_step, how="measured"))


def failure_finding(sent: Sent, message: Text) -> Finding:
    """Return the finding for a request that the server failed, with its cause if that is known."""
    for match in recognise(sent.error):
        if match.entry.severity == "error" and match.entry.code != "none":
            return match.finding(how="measured")
    if sent.status in _TIMEOUT_STATUSES:
        code, next_step = "request-timeout", say("probe.skip-gateway")
    elif sent.status == 502:
        code, next_step = "server-unreachable", say("probe.skip-gateway")
    else:
        code, next_step = "unknown-error", say("probe.read-the-log")
    return finding(code, message, fix=next_step, how="measured")


def _overloaded(observation: Observation, message: Text, severity: Severity) -> Judgement:
    first, last = observation.readings[0], observation.readings[-1]
    preemptions = last.preemptions - first.preemptions
    if preemptions or last.kv_cache_usage >= FULL_KV_CACHE:
        code = "kv-cache-full"
        message = say("probe.kv-cache-is-limit", finding=message, preemptions=preemptions)
    else:
        code = "server-overloaded"
    evidence = say(
        "probe.still-working",
        tokens=counted(observation.other_tokens, "token"),
        seconds=last.seconds - first.seconds,
        gauges=gauges_of(last),
    )
    return Judgement(
        "overloaded", finding(code, message, severity, evidence=evidence, how="measured")
    )


def _judge_failure(observation: Observation, ping: Sent) -> Judgement:
    """Judge a server that returned an error for a ping."""
    readings = observation.readings
    if ping.status in (*_BUSY_STATUSES, *_TIMEOUT_STATUSES) and readings:
        is_working = observation.other_tokens > 0 and not has_gone_back(readings)
        if is_working and (observation.has_queue or ping.status == 503):
            message = say("probe.overloaded-refuses", status=ping.status)
            return _overloaded(observation, message, "error")
    if ping.status and ping.status < 500 and ping.status not in _TIMEOUT_STATUSES:
        return _unknown(say("probe.ping-refused", error=ping.error), say("probe.skip-gateway"))
    message = say("probe.ping-failed", error=ping.error)
    return Judgement("unknown", failure_finding(ping, message))


def _judge_without_metrics(observation: Observation) -> Judgement:
    ping, reason = observation.pings[-1], observation.metrics_error
    if ping.outcome == "answered":
        what = say("probe.answers-without-metrics", seconds=ping.seconds, reason=reason)
        return _unknown(what, say("probe.find-metrics"))
    message = say("probe.silent-without-metrics", seconds=ping.seconds, reason=reason)
    timed_out = finding("request-timeout", message, fix=say("probe.find-metrics"), how="measured")
    return Judgement("unknown", timed_out)


def _judge_silence(observation: Observation) -> Judgement:
    """Judge a server that left a ping unanswered."""
    readings, ping = observation.readings, observation.pings[-1]
    last, since = readings[-1], last_advance(readings, ping.start)
    if has_advanced(*readings[-2:]):
        return _overloaded(observation, say("probe.overloaded-ping", seconds=ping.seconds), "error")
    silence, needed = last.seconds - since, silence_that_means_frozen(last)
    if silence < needed:
        message = say("probe.too-short", seconds=silence, needed=needed)
        fix = say("probe.wait-longer", seconds=math.ceil(needed))
        return Judgement("unknown", finding("request-timeout", message, fix=fix, how="measured"))

    details: dict[str, Any] = {"evidence": gauges_of(last), "how": "measured"}
    gauges = {(now.running, now.waiting) for now in readings if now.seconds >= since}
    if last.kv_cache_usage >= FULL_KV_CACHE:
        message = say("probe.frozen-kv-cache", seconds=silence)
        cause = finding("kv-cache-full", message, fix=say("probe.restart-with-room"), **details)
    elif len(gauges) > 1:
        message = say("probe.frozen-queue", seconds=silence)
        cause = finding("engine-stalled", message, fix=say("probe.unblock-queue"), **details)
    else:
        cause = finding("engine-frozen", say("probe.frozen", seconds=silence), **details)
    return Judgement("frozen", cause)


def _judge_answers(observation: Observation) -> Judgement:
    """Judge a server that answered every ping."""
    if observation.other_tokens < 0:
        return _unknown(say("probe.other-metrics"), say("probe.one-replica"))
    unserved, fresh = observation.unserved, observation.fresh_readings
    slowest = max(ping.seconds for ping in observation.pings)
    is_busy = observation.other_tokens > 0
    if unserved.stuck and not (is_busy and observation.has_queue):
        requests = counted(unserved.stuck, "request")
        seconds = fresh[-1].seconds - fresh[0].seconds
        message = say("probe.starved", requests=requests, seconds=seconds)
        evidence = say("probe.overtaken", seconds=slowest, gauges=gauges_of(fresh[-1]))
        starved = finding("request-starved", message, evidence=evidence, how="measured")
        return Judgement("starved", starved)
    if observation.has_queue:
        severity: Severity = "error" if slowest > observation.seconds else "warning"
        return _overloaded(observation, say("probe.overloaded-queue", seconds=slowest), severity)
    if unserved.suspected:
        return _unknown(say("probe.starved-or-prefilling"), say("probe.when-quiet"))
    return Judgement("healthy")


def judge_server(observation: Observation) -> Judgement:
    """Return the state, and for any but "healthy" the finding that explains it."""
    if not observation.pings:
        return Judgement("unknown", finding("engine-asleep", say("probe.asleep"), how="measured"))
    for ping in observation.pings:
        if ping.outcome == "failed":
            return _judge_failure(observation, ping)
    if observation.metrics_error:
        return _judge_without_metrics(observation)
    if has_gone_back(observation.readings):
        return _unknown(say("probe.counters-fell"), say("probe.one-replica"))
    return _judge_answers(observation) if observation.is_answered else _judge_silence(observation)

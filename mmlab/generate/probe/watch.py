"""Watches a server: reads its counters while a few one-token requests go through it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.progress import Report
from mmlab.generate.probe.counters import (
    Counters,
    Unserved,
    count_unserved,
    has_advanced,
    last_advance,
)
from mmlab.generate.probe.server import Pending, ProbedServer, Sent

DEFAULT_TIMEOUT = 30.0
_LONGEST_DEFAULT_TIMEOUT = 120.0
_SHORTEST_FREEZE = 10.0  # seconds without work, before which no engine is called frozen
_WARM_UP = 60.0  # the same for an engine's first request, which may compile kernels
_READINGS_PER_WINDOW = 12
_COMPLETION: dict[str, Any] = {"prompt": "Hi"}
_CHAT: dict[str, Any] = {"messages": [{"role": "user", "content": "Hi"}]}
_NO_SUCH_ROUTE = (400, 403, 404, 405, 501)


def silence_that_means_frozen(reading: Counters) -> float:
    """Return how many seconds without work are too many to be one slow step of this engine."""
    if not reading.generated_tokens:
        return _WARM_UP
    return max(_SHORTEST_FREEZE, 2 * reading.slowest_prefill)


@dataclass(frozen=True)
class Observation:
    """The counters and the pings, which are the probe's own requests for one token."""

    readings: tuple[Counters, ...]
    pings: tuple[Sent, ...]
    seconds: float  # the time between two pings
    metrics_error: str  # why the last reading failed, if it did

    @property
    def is_answered(self) -> bool:
        return bool(self.pings) and all(ping.outcome == "answered" for ping in self.pings)

    @property
    def fresh_readings(self) -> list[Counters]:
        """Those after the first ping. Some releases update the gauges only with a token."""
        return [reading for reading in self.readings if reading.seconds >= self.pings[0].end]

    @property
    def other_tokens(self) -> int:
        """The tokens that were generated for other clients."""
        own = sum(ping.outcome == "answered" for ping in self.pings)
        return self.readings[-1].generated_tokens - self.readings[0].generated_tokens - own

    @property
    def has_queue(self) -> bool:
        """Whether requests were waiting in most readings."""
        readings = self.readings[1:]
        return 2 * sum(reading.waiting > 0 for reading in readings) > len(readings)

    @property
    def unserved(self) -> Unserved:
        readings = self.fresh_readings
        if not self.is_answered or len(readings) < 2 or self.metrics_error:
            return Unserved(0, 0)
        return count_unserved(readings, own_tokens=len(self.pings) - 1)


def _needs_a_longer_look(observation: Observation) -> bool:
    """Return whether requests seem to starve, but might be in a prefill or waiting for input."""
    if not observation.unserved.suspected:
        return False
    if observation.other_tokens > 0:
        return not observation.has_queue
    return not observation.readings[-1].running


class Watch:
    """Collects the readings and pings of one probe."""

    def __init__(
        self, server: ProbedServer, seconds: float, timeout: float | None, report: Report
    ) -> None:
        self.server, self._seconds, self._report = server, seconds, report
        self.readings: list[Counters] = []
        self.pings: list[Sent] = []
        self._metrics_error = ""
        self._prompt = _COMPLETION
        self._read()
        needed = silence_that_means_frozen(self.readings[0]) if self.readings else 0
        self.timeout = timeout or min(max(DEFAULT_TIMEOUT, needed), _LONGEST_DEFAULT_TIMEOUT)

    def _read(self) -> None:
        if self._metrics_error and not self.readings:
            return  # this server has no metrics
        try:
            self.readings.append(self.server.counters())
            self._metrics_error = ""
        except MmlabError as error:
            self._metrics_error = error.args[0]

    def _wait(self, event: threading.Event, is_over: Callable[[], bool], activity: str) -> None:
        """Read the counters until the event is set or the wait is over."""
        while True:
            self._report(activity, None)
            has_ended = event.wait(min(1.0, self._seconds / _READINGS_PER_WINDOW))
            self._read()
            if has_ended or is_over():
                return

    def _pause_until(self, seconds: float) -> None:
        self._wait(threading.Event(), lambda: self.server.seconds >= seconds, "Reading /metrics")

    def _has_waited_enough(self, ping: Pending) -> bool:
        """Give up after a whole timeout without work, or just after work that was for others."""
        now, readings = self.server.seconds, self.readings
        if self._metrics_error or len(readings) < 2:
            return now - ping.start >= self.timeout
        if not has_advanced(*readings[-2:]):
            return readings[-1].seconds - last_advance(readings, ping.start) >= self.timeout
        others_wait = readings[-1].waiting > 1
        return now - ping.start >= (
            min(self._seconds, self.timeout) if others_wait else self.timeout
        )

    def _ping(self) -> Sent:
        ping = self.server.ask_for_token(self._prompt)
        self._wait(ping.ended, lambda: self._has_waited_enough(ping), "Waiting for one token")
        sent = ping.finish()
        if sent.status in _NO_SUCH_ROUTE and self._prompt is _COMPLETION:
            self._prompt = _CHAT  # many gateways pass on nothing else
            return self._ping()
        if sent.status == 401:
            raise MmlabError(sent.error)
        if sent.outcome == "answered" and self.readings and self.readings[-1].seconds < sent.end:
            self._read()  # the answer came just as the wait was over
        self.pings.append(sent)
        return sent

    def _observation(self, readings: Sequence[Counters], pings: Sequence[Sent]) -> Observation:
        return Observation(tuple(readings), tuple(pings), self._seconds, self._metrics_error)

    def observe(self) -> Observation:
        """Ping the server twice, a few seconds apart, and a third time if there is a doubt."""
        first_reading, first_ping = max(0, len(self.readings) - 1), len(self.pings)

        def so_far() -> Observation:
            return self._observation(self.readings[first_reading:], self.pings[first_ping:])

        if self.readings and self.readings[-1].is_asleep:
            return so_far()  # some releases crash on a request while they sleep
        first = self._ping()
        if first.outcome == "cancelled" or not self.readings:
            return so_far()
        self._pause_until(first.end + self._seconds)
        self._ping()
        if _needs_a_longer_look(so_far()):
            self._pause_until(first.end + min(self.timeout, DEFAULT_TIMEOUT))
            self._ping()
        return so_far()

    def wait_for(self, request: Pending) -> None:
        """Read the counters until the user's request has ended, or for the timeout."""
        deadline = request.start + self.timeout
        self._wait(request.ended, lambda: self.server.seconds >= deadline, "Sending the request")

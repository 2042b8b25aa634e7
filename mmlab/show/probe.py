"""Views of a probe: the server's state, and the counters that show it."""

from typing import Any

from mmlab.generate.probe.counters import Counters
from mmlab.generate.probe.probe import Probe
from mmlab.generate.probe.server import Sent
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.verdict import verdict_blocks

_COUNTERS = {
    "running": "requests running",
    "waiting": "requests waiting",
    "steps": "engine steps",
    "prompt_tokens": "prompt tokens",
    "generated_tokens": "generated tokens",
    "finished": "requests finished",
    "preemptions": "preemptions",
}
_OUTCOMES = {"answered": "answered in", "failed": "failed after", "cancelled": "cancelled after"}


def _outcome(sent: Sent) -> str:
    return f"{_OUTCOMES[sent.outcome]} {sent.seconds:.2f} s"


def _counters_table(first: Counters, last: Counters) -> b.Table:
    rows = []
    for name, label in _COUNTERS.items():
        before, after = getattr(first, name), getattr(last, name)
        rows.append([label, f"{before:,}", f"{after:,}", f"{after - before:+,}"])
    before, after = first.kv_cache_usage, last.kv_cache_usage
    rows.insert(2, ["KV cache in use", f"{before:.1%}", f"{after:.1%}", f"{after - before:+.1%}"])
    return b.Table(("/metrics", "at the start", f"after {last.seconds:.0f} s", "change"), rows)


@text_view(Probe)
def probe_blocks(probe: Probe) -> list[b.Block]:
    blocks = [*verdict_blocks(probe, "Healthy"), b.Line("State", probe.state)]
    if probe.pings:
        blocks.append(b.Line("One-token requests", "; ".join(map(_outcome, probe.pings))))
    if probe.request_outcome:
        outcome = _outcome(probe.sent) if probe.sent else "not sent"
        blocks.append(b.Line("Your request", outcome))
    # A report hides the server's words in a finding, and keeps them here for review.
    errors = dict.fromkeys(sent.error for sent in (*probe.pings, probe.sent) if sent)
    blocks += [b.Line("Error", error) for error in errors if error not in probe.summary]
    if probe.counters:
        blocks.append(_counters_table(probe.counters[0], probe.counters[-1]))
    return blocks + b.footer(probe.basis)


@table_view(Probe)
def probe_table(probe: Probe) -> DataFrame:
    return records(probe.counters, Counters)


def _draw_requests(probe: Probe, ax: Axes) -> None:
    """Draw each request that the probe sent, from its start to its end."""
    rows = [("one-token requests", probe.pings)]
    if probe.sent:
        rows.append(("your request", (probe.sent,)))
    ends: dict[str, Any] = {
        "answered": ("o", canvas.GREEN),
        "failed": ("s", canvas.RED),
        "cancelled": ("X", canvas.RED),
    }
    handles = {}
    for y, (_, requests) in enumerate(rows):
        for sent in requests:
            marker, colour = ends[sent.outcome]
            ax.plot([sent.start, sent.end], [y, y], color=colour, linewidth=3)
            (handles[sent.outcome],) = ax.plot(sent.end, y, marker, color=colour, markersize=9)
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    ax.set_ylim(len(rows) - 0.4, -0.6)
    _legend(ax, handles.values(), handles.keys())


def _legend(ax: Axes, *entries: Any) -> None:
    ax.legend(*entries, loc="center left", bbox_to_anchor=(1.02, 0.5), fontsize=9)


@plot_view(Probe, "counters", when=lambda probe: len(probe.counters) > 1)
def plot_counters(probe: Probe, ax: Axes | None) -> Figure:
    from matplotlib.ticker import MaxNLocator

    places = [(1.5, 0, 6.0, 1.2), (1.5, 1.4, 6.0, 1.2), (1.5, 2.8, 6.0, 0.6)]
    panels = gauges, tokens, requests = canvas.panels(ax, places)
    readings = probe.counters
    seconds = [reading.seconds for reading in readings]
    running = [reading.running for reading in readings]
    waiting = [reading.waiting for reading in readings]
    generated = [reading.generated_tokens - readings[0].generated_tokens for reading in readings]
    line: dict[str, Any] = {"drawstyle": "steps-post", "linewidth": 2}
    gauges.plot(seconds, running, "-", color=canvas.BLUE, label="running", **line)
    gauges.plot(seconds, waiting, "--", color=canvas.ORANGE, label="waiting", **line)
    tokens.plot(seconds, generated, ".-", color=canvas.INK, **line)
    _legend(gauges)
    _draw_requests(probe, requests)

    for panel, label, values in (
        (gauges, "requests", running + waiting),
        (tokens, "tokens generated\nsince the start", generated),
    ):
        top = max(1, *values)
        panel.set_ylim(min(values) - 0.1 * top if min(values) < 0 else -0.1 * top, 1.15 * top)
        panel.set_ylabel(label, fontsize=10)
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.tick_params(labelbottom=False)
    end = max([*seconds, *(sent.end for sent in (*probe.pings, probe.sent) if sent)])
    for panel in panels:
        panel.set_xlim(-0.02 * end, 1.02 * end)
        panel.spines[["top", "right"]].set_visible(False)
    title = f"State: {probe.state}."
    if probe.status == "no fault found":
        title = f"The server is healthy: it answered in {probe.pings[0].seconds:.2f} s."
    requests.set_xlabel("time (s)", fontsize=10)
    return canvas.finish(ax or requests, title, probe)

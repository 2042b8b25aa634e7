"""Views of the tokens, time and memory that were measured for each image size."""

from mmlab.core.errors import MmlabError
from mmlab.generate.engines.settings import Settings, resolution_words
from mmlab.generate.growth import Growth, Measurement
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view


def _name(size: Measurement, separator: str) -> str:
    """Return the image's size, and the resolution settings with which it was sent."""
    settings = Settings(
        mm_processor_kwargs=size.mm_processor_kwargs, max_image_side=size.max_image_side
    )
    return separator.join([f"{size.width}×{size.height}", *resolution_words(settings)])


@text_view(Growth)
def growth_blocks(growth: Growth) -> list[b.Block]:
    head = ("image", "calculated tokens", "measured tokens", "seconds", "extra memory (MB)")
    rows = [
        [
            _name(size, ", "),
            str(size.calculated_tokens or "–"),
            size.error or str(size.prompt_tokens),
            f"{size.seconds:.2f}",
            "–" if size.peak_bytes is None else f"{size.peak_bytes / 1e6:.0f}",
        ]
        for size in growth.measurements
    ]
    banner = b.Banner("info", "Growth", growth.summary)
    return [banner, b.Table(head, rows), *b.footer(growth.basis)]


@table_view(Growth)
def growth_table(growth: Growth) -> DataFrame:
    return records(growth.measurements, Measurement)


@plot_view(Growth, "growth")
def plot_growth(growth: Growth, ax: Axes | None) -> Figure:
    sizes = growth.successful
    if not sizes:
        raise MmlabError(growth.summary)
    ax, tokens = canvas.axes(ax, 4.0), [size.prompt_tokens or 0 for size in sizes]
    ax.bar(range(len(sizes)), tokens, 0.6, color=canvas.SKY, label="measured")
    calculated = {
        x: size.calculated_tokens for x, size in enumerate(sizes) if size.calculated_tokens
    }
    if calculated:
        ax.plot([*calculated], [*calculated.values()], "D", color=canvas.INK, label="calculated")
    for x, size in enumerate(sizes):
        memory = "" if size.peak_bytes is None else f", +{size.peak_bytes / 1e6:.0f} MB"
        label = f"{size.prompt_tokens} tokens\n{size.seconds:.2f} s{memory}"
        canvas.write(ax, x, tokens[x] + max(tokens) * 0.04, label, va="bottom")
    ax.set_xticks(range(len(sizes)), [_name(size, "\n") for size in sizes], parse_math=False)
    ax.set_ylim(0, max(tokens) * 1.42)
    ax.legend(loc="upper left", ncols=2, fontsize=9, frameon=False)
    return canvas.finish(ax, growth.summary, growth, "image (px)", "prompt (tokens)")

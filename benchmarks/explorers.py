"""From a control to the verdict and to the picture in Chromium, beside a bare matplotlib plot."""

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.e2e.lab import start_lab
from tests.support.explorers import photo

_CHANGES = 9
_PAUSE_SECONDS = 0.5
# Sets a control, and times each part from that event to the end of the frame that shows its change.
# The pane loses its "stale" class with the kernel's last message, after the new picture.
_CHANGE = """async (control, value) => {
    const root = control.closest(".mmlab-explorer");
    const painted = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    const changed = (part, isDone) => new Promise(done => {
        const watcher = new MutationObserver(() => isDone() && (watcher.disconnect(), done()));
        watcher.observe(part, {subtree: true, childList: true, attributes: true});
    });
    const verdict = [...root.querySelectorAll(":scope > .mmlab-verdict")].at(-1);
    const pane = root.querySelector(".mmlab-pane");
    const [text, start] = [verdict.textContent, performance.now()];
    const elapsed = () => performance.now() - start;
    const hasVerdict = () => verdict.textContent !== text;
    const times = [
        changed(verdict, hasVerdict).then(painted).then(elapsed),
        changed(pane, () => hasVerdict() && !pane.classList.contains("mmlab-stale"))
            .then(() => pane.querySelector("img")?.decode()).then(painted).then(elapsed),
    ];
    control.value = value;
    control.dispatchEvent(new Event("change", {bubbles: true}));
    return Promise.all(times);
}"""
_BARE_PLOT = """import io, ipywidgets as w
from matplotlib.figure import Figure
def draw(_=None):
    text.value = control.value
    figure = Figure(figsize=(9, 3.6))
    figure.subplots().plot([1, int(control.value), 3])
    figure.savefig(file := io.BytesIO(), format="png")
    image.value = file.getvalue()
control = w.Text("1", description="value", continuous_update=False)
text, image = w.HTML(), w.Image()
control.observe(draw, "value")
draw()
parts = [control, text.add_class("mmlab-verdict"), w.VBox([image]).add_class("mmlab-pane")]
w.VBox(parts).add_class("mmlab-explorer")"""

_GUARD = '"guard4", vllm="0.9.2", gpu="A100 80GB"'
_FIT = f'mmlab.budget("photo.jpg", {_GUARD})'
_TRACE = 'mmlab.tokens([{"role": "user", "content": ["Well?", {"image": "photo.jpg"}]}], "gemma3")'
_VIDEO = 'mmlab.budget("1280x720x900@30", "qwen2-vl", gpu="A100 80GB")'
_DIAGNOSIS = 'mmlab.diagnose(mmlab.sample("guard4-square-image.json"))'
_ROWS = ("Guard 4: 4000×4000, A100", "Gemma 3: string format")
# A result, the control that changes its verdict with two values for it, and the tabs to time.
_CASES = [
    ("budget", _FIT, "height", ("4032", "3024"), ["Size map", "Cost by tiles", "Cost by size"]),
    ("budget", _FIT, "height", ("4032", "3024"), ["Tiles on the photo", "Scheduler", "Releases"]),
    ("budget", _FIT, "max_num_batched_tokens", ("4096", "8192"), ["Size map", "GPU memory"]),
    ("budget", _FIT, "max_num_batched_tokens", ("4096", "8192"), ["Requests at once"]),
    ("tokens", _TRACE, "content format", ("string", "openai"), ["Tokens and pixels"]),
    ("tokens", _TRACE, "content format", ("string", "openai"), ["Image boundary", "Attention"]),
    ("video", _VIDEO, "max_pixels", ("460800", "230400"), ["Frames that fit"]),
    ("diagnosis", _DIAGNOSIS, "vLLM", ("0.35.0", "0.9.2"), ["Figure"]),
    ("matrix", "mmlab.matrix()", "case", _ROWS, ["Recorded runs"]),
]


def medians(explorer, label: str, values: tuple[str, str]) -> tuple[float, float]:
    """Return the milliseconds to the verdict and to the picture. The first change is a warm-up."""
    times = []
    for turn in range(_CHANGES + 1):
        time.sleep(_PAUSE_SECONDS)
        times.append(explorer.control(label).evaluate(_CHANGE, values[turn % 2]))
    verdicts, pictures = zip(*times[1:], strict=True)
    return median(verdicts), median(pictures)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, start_lab(Path(folder)) as lab:
        Path(folder, "photo.jpg").write_bytes(photo(4032, 3024, noise=4))
        text, bare = medians(lab.run_code(_BARE_PLOT), "value", ("2", "1"))
        print(f"a bare label: {text:.0f} ms; a bare plot: {bare:.0f} ms")
        for name, result, label, values, tabs in _CASES:
            lab.close()
            explorer = lab.run_code(f"import mmlab\nmmlab.explore({result})")
            explorer.shows("Add photos or videos")  # the scripts have loaded
            for tab in tabs:
                explorer.tab(tab)
                verdict, picture = medians(explorer, label, values)
                print(
                    f"{name}, {label}, {tab}: verdict {verdict:.0f} ms, picture {picture:.0f} ms "
                    f"({picture / bare:.1f}× the bare plot)",
                    flush=True,
                )

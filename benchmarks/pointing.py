"""From the pointer to the picture in Chromium, beside an element that does nothing."""

import tempfile
from pathlib import Path
from statistics import median, quantiles

from tests.e2e.lab import start_lab
from tests.support import tiny
from tests.support.explorers import photo

# From the event's own time stamp to a task that runs once the next frame has been painted.
_WATCH = """part => {
    window.delays = [];
    part.addEventListener("pointermove", event => requestAnimationFrame(() => {
        setTimeout(() => delays.push(performance.now() - event.timeStamp));
    }));
}"""
_MOVES = 100


def delays(page, part) -> list[float]:
    part.scroll_into_view_if_needed()
    box = part.bounding_box()
    part.evaluate(_WATCH)
    for move in range(_MOVES):
        x, y = (move * 0.37) % 0.9 + 0.05, (move * 0.23) % 0.9 + 0.05
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        page.wait_for_function(f"delays.length > {move}")
    return page.evaluate("delays")


def say(name: str, times: list[float]) -> None:
    print(f"{name}: median {median(times):.0f} ms, 95% under {quantiles(times, n=20)[-1]:.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, start_lab(Path(folder)) as lab:
        Path(folder, "photo.jpg").write_bytes(photo(4032, 3024, noise=16))
        fit = '"guard4", vllm="0.9.2", gpu="A100"'
        explorer = lab.run_code(f'import mmlab\nmmlab.explore(mmlab.budget("photo.jpg", {fit}))')
        say("the size map", delays(lab.page, explorer.box.locator("[data-part=plane]")))
        say("a bare element", delays(lab.page, explorer.box.locator(".mmlab-footer")))
        lab.close()
        request = '[{"role": "user", "content": [{"image": "photo.jpg"}, "Safe?"]}]'
        explorer = lab.run_code(f'import mmlab\nmmlab.explore(mmlab.tokens({request}, "guard4"))')
        say("tokens and pixels", delays(lab.page, explorer.box.locator("[data-part=photo]")))
        lab.close()
        model = str(tiny.gemma3(Path(folder, "model")))
        explorer = lab.run_code(
            f"import mmlab\nengine = mmlab.load({model!r}, progress=False)\n"
            f"mmlab.explore(mmlab.inspect(engine, {request}, 'Some words. ' * 25))"
        )
        say("an answer of 300 tokens", delays(lab.page, explorer.box.locator("[data-part=strip]")))

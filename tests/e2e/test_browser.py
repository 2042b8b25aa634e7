"""Each notebook in a real JupyterLab: Run All, every control of its explorer, save and reopen.

They share one file so that they share one server. What is on the screen is compared with the API.
"""

import base64
import csv
import io
import json
import math
import re
import zipfile
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

import mmlab
from mmlab.analysis.budget import with_charts
from tests.e2e.lab import MINUTE, SCREEN
from tests.support import assets
from tests.support.clips import write_video
from tests.support.colab import COLAB, environment
from tests.support.explorers import curl, photo

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
KEPT = "mmlab-inputs/phone.jpg"


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def chat_curl(model, *parts):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return curl({"model": model, "messages": chat(*parts)})


def inline(path):
    url = f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def point(part, across, down):
    part.scroll_into_view_if_needed()
    box = part.bounding_box()
    part.hover(position={"x": across * box["width"], "y": down * box["height"]})


def check_pointing(explorer, trace, image):
    """Both ways, against the table's positions and boxes."""
    table = mmlab.table(trace).query(f"image == {image}")
    live = explorer.box.locator(".mmlab-pointing")
    picture, readout = live.locator("[data-part=photo]"), live.get_by_role("status")
    mosaics = live.locator("[data-part=mosaic]")
    expect(mosaics.first).to_have_attribute("data-position", str(table.offset.min()))
    expect(mosaics).to_have_count(len(trace.patches[image].regions))
    right, bottom = trace.patches[image].boxes().max(axis=0)[2:]
    for mosaic in (mosaics.first, mosaics.last):
        first, columns, rows = (
            int(mosaic.get_attribute(f"data-{name}")) for name in ("position", "columns", "rows")
        )
        point(mosaic, 3.5 / columns, 2.5 / rows)
        token = table[table.offset == first + 2 * columns + 3].iloc[0]
        expect(readout).to_contain_text(re.compile(f"Position ≈?{token.offset},"))
        said = re.search(r"x (\d+)–(\d+), y (\d+)–(\d+)", readout.inner_text()).groups()
        box = (token.left, token.right, token.top, token.bottom)
        assert list(map(int, said)) == pytest.approx(box, abs=1)
        frame, lit = picture.bounding_box(), picture.locator("[data-part=lit]").bounding_box()
        assert lit["x"] - frame["x"] == pytest.approx(token.left / right * frame["width"], abs=1)
        assert lit["y"] - frame["y"] == pytest.approx(token.top / bottom * frame["height"], abs=1)

    token = table.iloc[len(table) // 2 + 3]
    x, y = (token.left + token.right) / 2, (token.top + token.bottom) / 2
    point(picture, x / right, y / bottom)
    covering = table.query(f"left <= {x} < right and top <= {y} < bottom")
    expect(readout).to_contain_text(re.compile(f"Position ≈?{token.offset},"))
    expect(mosaics.locator("[data-part=lit]")).to_have_count(len(covering))


def test_image_boundaries(lab, phone_photo, small_photo):
    explorer = lab.run_notebook(1)
    explorer.shows("loses image 1 at token 109")
    explorer.fits_one_screen("1", ["model", "vLLM", "content format"], "[data-part=mosaic]")
    expect(explorer.card("Example: house.png")).to_contain_text("✕")
    house, text = mmlab.sample("house.png"), "What colour is the house?"
    settings = {"vllm": "0.36.0", "content_format": "string"}
    explorer.press("More settings")
    for label, option, change in [
        ("newline patch", "with the complete fix", {"fix": "complete"}),
        ("newline patch", "vLLM as released", {"fix": "released"}),
        ("vLLM", "0.10.0", {"vllm": "0.10.0"}),
    ]:
        explorer.choose(label, option)
        settings |= change
        explorer.agrees_with(mmlab.tokens(chat(text, house), GEMMA, **settings))
    explorer.press("Fewer settings")

    explorer.choose("content format", "openai")
    settings["content_format"], text = "openai", "\n<b>Be brief.</b> $x$"
    explorer.box.locator(".mmlab-card textarea").first.fill(text)
    explorer.shows("starts with 1 newline: <b>Be brief.</b> $x$")
    explorer.upload(phone_photo, small_photo)
    explorer.shows("small.jpg (700×300) was added")
    explorer.control("do_pan_and_scan").check()
    settings["mm_processor_kwargs"] = {"do_pan_and_scan": True}
    photos = [{"image": KEPT}, {"image": "mmlab-inputs/small.jpg"}]
    trace = mmlab.tokens(chat(text, *photos), GEMMA, **settings)
    explorer.agrees_with(trace)
    check_pointing(explorer, trace, 1)
    explorer.press("Show phone.jpg")
    check_pointing(explorer, trace, 0)
    explorer.draws(mmlab.plot(trace, "patches"))

    image = "<start_of_image>"
    explorer.tab("Details")
    for name, which, prompt in [
        ("Add text", 0, f"$x${image}{image}More text<"),
        ("Move left", -1, f"$x${image}More text{image}<"),
        ("Remove", 1, f"More text{image}<"),
    ]:
        explorer.box.get_by_role("button", name=name, exact=True).nth(which).click()
        explorer.shows(prompt)
    role = explorer.box.locator(".mmlab-cards select").first
    role.select_option("assistant")
    explorer.shows("roles must alternate")
    role.select_option("user")
    explorer.add("huge")
    explorer.shows("There is no file 'huge'")
    explorer.add("2000 x 500")
    expect(explorer.card("2000×500")).to_contain_text("size only")

    explorer.tab("Tokens and pixels")
    explorer.paste(chat_curl(GUARD, inline(phone_photo), "Is this safe?"))  # 20 MB of text
    explorer.shows("The request is now the pasted one")
    trace = mmlab.tokens(chat({"image": KEPT}, "Is this safe?"), GUARD, vllm="0.10.0")
    explorer.agrees_with(trace)
    check_pointing(explorer, trace, 0)
    lab.look(explorer.box, "1-guard")
    lab.page.set_viewport_size(SCREEN | {"width": 1024})
    both = (explorer.box.locator(f"[data-part={part}]").first for part in ("photo", "mosaic"))
    lab.page.wait_for_timeout(500)  # the script draws again for the new width
    assert lab.hidden_parts(explorer.box, *both) == []
    lab.page.set_viewport_size(SCREEN)
    explorer.choose("model", GEMMA)
    saved = lab.reopened_view("mmlab.plot(result, 'patches')", "google/gemma-3-4b-it · vLLM 0.10.0")
    lab.look(saved, "1-reopened")


def check_dragging(explorer, **settings):
    """While the button is down, nothing comes from the kernel."""
    live = explorer.box.locator(".mmlab-drag")
    plane, status = live.locator("[data-part=plane]"), live.get_by_role("status")
    point(plane, 0.1, 0.1)
    explorer.page.mouse.down()
    outcomes = set()
    for place in ((0.05, 0.9), (0.9, 0.6), (0.52, 0.48), (0.6, 0.55)):
        point(plane, *place)
        size = tuple(map(int, re.match(r"(\d+)×(\d+)", status.inner_text()).groups()))
        fit = mmlab.budget(size, GUARD, **settings)
        rows, columns = fit.cost.grid
        assert (
            live.locator("[data-part=numbers]")
            .inner_text()
            .startswith(
                f"{rows} × {columns} tiles, charged {fit.charge} tokens against a budget of {fit.budget}."
            )
        )
        assert status.inner_text().endswith({"ok": "fits", "hang": "hangs"}[fit.outcome])
        grid, picture = (
            live.locator(f"[data-part={part}]").bounding_box() for part in ("padding", "photo")
        )
        right, bottom = with_charts(fit).charts.patches.boxes().max(axis=0)[2:]
        assert grid["width"] / picture["width"] == pytest.approx(right / size[0], rel=0.01)
        assert grid["height"] / picture["height"] == pytest.approx(bottom / size[1], rel=0.01)
        assert live.locator("[data-part=grid]").get_attribute("d").count("M") == rows + columns + 2
        outcomes.add(fit.outcome)
    assert outcomes == {"ok", "hang"}
    explorer.page.mouse.up()
    expect(explorer.control("width")).to_have_value(str(size[0]))
    explorer.shows(fit.summary)


def check_named_sizes(explorer, **settings):
    """Beside a dot, the read-out has either its name and its verdict, or neither."""
    live = explorer.box.locator(".mmlab-drag")
    for name, size in (("Full HD", (1920, 1080)), ("24 MP camera", (6000, 4000))):
        expect(live.locator("text", has_text=name)).to_be_visible()
        dot = live.locator(f"[data-name='{name}']").bounding_box()
        outcome = {"ok": "fits", "hang": "hangs"}[mmlab.budget(size, GUARD, **settings).outcome]
        for aside, is_named in ((4, True), (14, False)):
            explorer.page.mouse.move(
                dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2 - aside
            )
            status = live.get_by_role("status").inner_text()
            assert (name in live.locator("[data-part=numbers]").inner_text()) == is_named
            assert bool(re.fullmatch(f"{size[0]}×{size[1]}: . {outcome}", status)) == is_named


def test_encoder_budget(lab, phone_photo):
    explorer = lab.run_notebook(2)
    explorer.tab("Size map")
    controls = ["width", "model", "vLLM", "GPU", "GPUs (-tp)", "max_num_batched_tokens"]
    explorer.fits_one_screen("2", controls, "[data-part=plane]", ".mmlab-fixes")
    settings = {"vllm": "0.9.2", "gpu": "A100 80GB"}
    check_named_sizes(explorer, **settings)
    explorer.upload(phone_photo)
    own = mmlab.budget(phone_photo, GUARD, **settings)
    explorer.agrees_with(own)
    check_dragging(explorer, **settings)
    explorer.press("Undo the resize")
    explorer.agrees_with(own)
    assert b"A100" in explorer.download(explorer.button("Save SVG"))
    explorer.draws(mmlab.plot(own, "map"))

    explorer.tab("Size map")
    explorer.type("height", "4032")
    explorer.shows("hangs forever")
    explorer.press("Serve with --max-num-batched-tokens 2467")
    expect(explorer.control("max_num_batched_tokens")).to_have_value("2467")
    explorer.type("max_num_batched_tokens", "lots")
    explorer.shows("must be a whole number")
    explorer.lacks("charged")
    explorer.type("max_num_batched_tokens", "")
    explorer.press(re.compile("Resize to"))
    explorer.shows("It fits")

    explorer.paste(chat_curl(GUARD, {"type": "image_url", "image_url": {"url": "900x900"}}, "Hi"))
    explorer.shows("The pasted request has 1 image")
    explorer.tab("Releases")
    explorer.press("More settings")
    explorer.type("tokens of text", "50")
    explorer.type("width", "20000")
    settings["text_tokens"] = 50
    for act, label, value, change in [
        (explorer.choose, "GPU", "H100", {"gpu": "H100"}),
        (explorer.choose, "vLLM", "0.35.0", {"vllm": "0.35.0"}),
        (explorer.type, "max_patches", "4", {"mm_processor_kwargs": {"max_patches": 4}}),
        (explorer.type, "max_model_len", "500", {"max_model_len": 500}),
        (explorer.type, "other flags", "--max-num-seqs 8", {"max_num_seqs": 8}),
    ]:
        act(label, value)
        settings |= change
        explorer.agrees_with(mmlab.budget((20000, 900), GUARD, **settings))
    explorer.control("offline inference (the LLM class)").check()
    fit = mmlab.budget((20000, 900), GUARD, **settings, offline=True)
    explorer.agrees_with(fit)
    explorer.draws(mmlab.plot(fit, "releases"))
    saved = lab.reopened_view("offline=True", "20000×900")
    expect(saved.locator("img").first).to_be_visible()
    lab.look(saved, "2-reopened")


HANGING = """import mmlab
mmlab.explore(mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100 80GB"))"""


def check_several_photos(lab, explorer):
    """Each card, the map and the verdict agree with the API."""
    settings = {"vllm": "0.9.2", "gpu": "A100 80GB"}
    sizes = {"a": (641, 478), "b": (1100, 1100), "c": (3000, 800), "d": (800, 1400)}
    paths = [lab.root / f"{name}.jpg" for name in sizes]
    for path, size in zip(paths, sizes.values(), strict=True):
        path.write_bytes(photo(*size))
    explorer.upload(paths[0])
    explorer.upload(*paths[1:])
    fits = [mmlab.budget(path, GUARD, **settings) for path in paths]
    assert [fit.outcome for fit in fits] == ["ok", "hang", "hang", "ok"]
    for path, fit in zip(paths, fits, strict=True):
        verdict = {"ok": "• fits on its own", "hang": "✕ hangs"}[fit.outcome]
        expect(explorer.card(path.name)).to_contain_text(f"{fit.cost.length:,} tokens{verdict}")
        explorer.press(f"Show {path.name}")
        status = explorer.box.locator("[data-part=verdict]")
        expect(status).to_have_text(f"{fit.cost.size_text}: {verdict}")
    explorer.agrees_with(mmlab.budget(paths, GUARD, **settings))
    assert lab.hidden_parts(explorer.box, *(explorer.card(path.name) for path in paths)) == []
    explorer.fits_one_screen("photos", ["model"], "[data-part=plane]", ".mmlab-fixes")
    for path in paths[1:3]:
        explorer.card(path.name).get_by_role("button", name="Remove").click()
    explorer.agrees_with(mmlab.budget([paths[0], paths[3]], GUARD, **settings))
    expect(explorer.card("d.jpg")).to_contain_text("✓ fits")


def test_the_screen_agrees_with_the_api_for_several_photos(lab):
    check_several_photos(lab, lab.run_code(HANGING))


def test_save_after_a_reload_stores_the_current_view_and_a_lost_kernel_is_said(lab):
    explorer = lab.run_code(HANGING)
    explorer.shows("Point to try a size")
    assert "hangs forever" in lab.stored()
    lab.reload()
    explorer.choose("GPU", "H100")
    expect(lab.page.locator(".mmlab-saved")).to_contain_text('gpu="H100"')
    assert "hangs forever" not in lab.stored()
    explorer.lacks("The kernel")
    lab.kernel("restart")
    explorer.shows("The kernel is gone")
    lab.look(explorer.box, "gone")


def test_an_explorer_says_when_its_kernel_does_not_answer(lab):
    explorer = lab.run_code(f"import os\nprint('process', os.getpid())\n{HANGING}")
    explorer.shows("Point to try a size")
    printed = lab.page.locator(".jp-OutputArea-output").first.inner_text()
    kernel = psutil.Process(int(printed.split()[1]))
    kernel.suspend()
    try:
        explorer.choose("GPU", "H100")
        explorer.shows("The kernel has not answered")
    finally:
        kernel.resume()
    explorer.shows("It fits")
    explorer.lacks("The kernel")


def test_gpu_memory(lab):
    explorer = lab.run_notebook(9)
    explorer.choose("GPU", "L4")
    explorer.shows("out-of-memory")
    explorer.fits_one_screen("9", ["model", "GPU", "GPUs (-tp)"], fix=".mmlab-fixes")
    explorer.type("GPUs (-tp)", "4")
    explorer.lacks("out-of-memory")


def test_video(lab, tmp_path):
    explorer = lab.run_notebook(10)
    explorer.fits_one_screen("10", ["video", "model", "media_io_kwargs"], fix=".mmlab-fixes")
    write_video(tmp_path / "mine.mp4", 1280, 720, 10, fps=0.25)
    explorer.upload(tmp_path / "mine.mp4")
    expect(explorer.card("mine.mp4")).to_contain_text("1280×720")
    explorer.add("1280x720x900@30")
    expect(explorer.card("size only")).to_contain_text("✕")
    explorer.press(re.compile(r"Use \d+ frames"))
    expect(explorer.card("size only")).not_to_contain_text("✕")


OTHER_EXPLORERS = """import mmlab
engine = mmlab.replay()
for result, options in [
    (mmlab.tokens([{"role": "user", "content": ["Hi", (64, 64)]}], "google/gemma-3-4b-it", content_format="string"), {}),
    (mmlab.diagnose(mmlab.sample("guard4-square-image.json")), {}),
    (mmlab.matrix(), {}),
    (mmlab.sweep(engine, mmlab.sample("gemma3-translation.json")), {"engine": engine}),
    (engine, {}),
    (mmlab.open_report("answer.json").results[0], {}),
]:
    display(mmlab.explore(result, **options))"""


def test_the_explorers_in_a_front_end_with_ipywidgets_7(tmp_path, lab, small_photo, checkpoints):
    """JupyterLab 3 has the widgets' front end of that release. The kernel has Colab's packages."""
    front_end = ["jupyterlab==3.6.8", "jupyterlab_widgets<2"]
    bin_ = environment(tmp_path / "env", *COLAB, *front_end, Path(mmlab.__file__).parents[1])
    with lab.another(tmp_path / "lab", bin_ / "python") as old:
        explorer = old.run_code(
            f"import ipywidgets\nassert ipywidgets.__version__ == '7.7.1'\n{HANGING}"
        )
        check_several_photos(old, explorer)
        explorer.tab("Cost by tiles")
        assert explorer.download(explorer.button("Save PNG")).startswith(b"\x89PNG")
        old.kernel("restart")
        explorer.shows("The kernel is gone")
        old.close()

        with mmlab.load(checkpoints["gemma3"], progress=False) as engine:
            answer = mmlab.inspect(engine, chat((64, 64), "Hi"), "A few words")
        mmlab.report(answer, keep_text=True).save(old.root / "answer.json")
        explorer = old.run_code(OTHER_EXPLORERS)
        explorer.upload(small_photo)
        explorer.choose("content format", "openai")
        trace = mmlab.tokens(chat("Hi", {"image": str(small_photo)}), GEMMA, vllm="0.36.0")
        explorer.agrees_with(trace)
        check_pointing(explorer, trace, 0)
        explorer = explorer.next()
        explorer.paste(paste := f"vllm serve {GEMMA} --dtype half")
        explorer.agrees_with(mmlab.diagnose(paste))
        explorer.tab("Write a bug report")
        explorer.press("Report")
        assert explorer.download(explorer.box.get_by_role("link")).startswith(b"PK")
        explorer = explorer.next()
        explorer.choose("case", "Guard 4: 4000×4000, A100")
        explorer.shows("0.8.4 to 0.10.0")
        explorer = explorer.next()
        explorer.type("seeds", "2")
        explorer.shows("Stale")
        explorer.press("Generate")
        explorer.tab("Answers and files")
        explorer.lacks("Stale")
        expect(explorer.control("answer to read").locator("option")).to_have_count(16)
        explorer = explorer.next()
        explorer.press("Ask")
        explorer.shows("Could not run")  # the recording has no answer about this photo
        explorer = explorer.next()
        explorer.box.locator("[data-part=token]").nth(1).hover()
        explorer.shows("Token 1:")


def test_the_plain_controls_work_where_no_script_loads(lab, small_photo):
    blocked = "**/lab/extensions/anywidget/**"
    lab.page.route(blocked, lambda route: route.abort())
    try:
        lab.load()
        explorer = lab.run_code('import mmlab\nmmlab.explore(mmlab.budget((4000, 4000), "guard4"))')
        explorer.upload(small_photo, button=re.compile("Add files"))
        fit = mmlab.budget(small_photo, GUARD, vllm="0.36.0")
        explorer.agrees_with(fit)
        explorer.lacks("Point to try")
        explorer.lacks("javascript error")
        explorer.press("Save PNG")
        assert explorer.download(explorer.box.get_by_role("link")).startswith(b"\x89PNG")
        lab.close()
    finally:
        lab.page.unroute(blocked)
        lab.load()


def test_repetition(lab, phone_photo):
    explorer = lab.run_notebook(3)
    lines = explorer.box.locator(".mmlab-lines textarea")
    expect(lines).to_have_value(re.compile("^temperature=0, repetition_penalty=1\n"))
    explorer.fits_one_screen("3", ["its name", "seeds", "max_tokens"])
    lines.fill("mine: temperature=hot")
    explorer.shows("Stale")
    explorer.press("Generate")
    explorer.shows("Could not run")
    lines.fill("mine: temperature=0")
    explorer.control("also run the model's defaults").uncheck()
    explorer.type("seeds", "2")
    explorer.type("max_tokens", "2000")
    explorer.press("Add a prompt")
    explorer.type("its name", "my own")
    explorer.control("prompt to edit").select_option(index=0)
    explorer.press("Remove this prompt")
    explorer.press("Generate")
    explorer.press("Stop")
    expect(explorer.button("Generate")).to_be_enabled()

    explorer.type("max_tokens", "3")
    explorer.choose("inject a fault", "bos-doubled")
    explorer.choose("inject a fault", "none")
    explorer.press("Generate")
    explorer.wait_for_new_result()
    explorer.tab("Answers and files")
    saved = explorer.download(explorer.button("Save CSV")).decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(saved, newline="")))
    assert {(row["setting"], row["seed"]) for row in rows} == {("mine", "0"), ("mine", "1")}
    assert "my own" in {row["prompt"] for row in rows}
    explorer.shows(f"No loop or empty text in {len(rows) // 2} answers")
    explorer.control("answer to read").select_option(index=1)
    assert json.loads(explorer.download(explorer.button("Save JSON")))["format"] == "mmlab-sweep"
    assert "max_tokens=3" in explorer.copied_code()
    explorer.upload(phone_photo)
    explorer.shows("phone.jpg (4032×3024)")
    explorer.shows("Stale")
    lab.reopened_view(f"No loop or empty text in {len(rows) // 2} answers")


def test_resolution(lab):
    explorer = lab.run_notebook(8)
    explorer.shows("not enough evidence")
    explorer.fits_one_screen("8", ["prompt to edit", "max_tokens"])
    lines = explorer.box.locator(".mmlab-lines textarea")
    expect(lines).to_have_value(re.compile("'longest_edge': 1024"))
    explorer.press("Remove this prompt")
    lines.fill("tiny: mm_processor_kwargs={'do_image_splitting': False}, max_image_side=200")
    explorer.type("max_tokens", "4")
    explorer.press("Generate")
    explorer.wait_for_new_result()
    explorer.tab("Answers and files")
    saved = explorer.download(explorer.button("Save CSV")).decode("utf-8-sig")
    (row,) = csv.DictReader(io.StringIO(saved, newline=""))
    assert (row["prompt"], row["image_tokens"]) == ("timetable.png", "64")
    assert float(row["cer"]) > 0.5
    explorer.tab("Resized page")
    lab.look(explorer.box, "8-page")


LIVE_SWEEP = """
import mmlab

engine = mmlab.load({folder!r}, progress=False)
first = mmlab.sweep(engine, [{{"role": "user", "content": "Hi"}}], seeds=1, max_tokens=2)
mmlab.explore(first, engine=engine)
"""


def test_rows_grow_on_the_readers_photo_and_stop_keeps_them(lab, checkpoints, small_photo):
    explorer = lab.run_code(LIVE_SWEEP.format(folder=str(checkpoints["gemma3"])))
    explorer.upload(small_photo)
    explorer.shows("small.jpg")
    settings = explorer.box.locator(".mmlab-lines textarea")
    explorer.type(settings, "long: max_tokens=300, ignore_eos=True\nendless: ignore_eos=True")
    explorer.type("max_tokens", "8000")
    explorer.press("Generate")
    expect(explorer.box.locator("tr", has_text="endless").first).to_contain_text("growing")
    finished = explorer.box.locator("tr", has_text="long").first.locator("td").nth(2)
    expect(finished).not_to_contain_text("ing")
    lab.look(explorer.box, "sweep-growing")
    explorer.press("Stop")
    explorer.shows("1 of 2 runs finished. It was interrupted.")
    explorer.lacks("growing")
    explorer.tab("Answers and files")
    saved = explorer.download(explorer.button("Save CSV")).decode("utf-8-sig").replace("\0", "")
    long, endless = csv.DictReader(io.StringIO(saved, newline=""))
    assert (long["tokens"], endless["label"]) == ("300", "unfinished")
    assert 300 <= int(endless["tokens"]) < 8000
    explorer.control("answer to read").select_option(index=1)
    explorer.shows("unfinished")
    assert "small.jpg" in explorer.copied_code()

    explorer.type("max_tokens", "7999")
    explorer.press("Generate")
    explorer.shows("growing")
    lab.kernel("interrupt")
    explorer.shows("It was interrupted.")

    explorer.type("max_tokens", "7998")
    explorer.press("Generate")
    explorer.shows("growing")
    waiting = lab.start_cell("print('waiting', flush=True); engine.generate('Hi', max_tokens=2)")
    expect(waiting).to_contain_text("waiting")
    explorer.shows("growing")
    lab.kernel("interrupt")  # which ends both the cell that waits for the model and the sweep
    expect(waiting).to_contain_text("KeyboardInterrupt")
    explorer.shows("It was interrupted.")
    lab.reopened_view("runs finished")


def test_gpu_session(lab, phone_photo):
    explorer = lab.run_notebook(4)
    answer = re.compile(r"\bred\b", re.IGNORECASE)
    expect(lab.page.locator(".jp-OutputArea-output", has_text=answer).first).to_be_attached()
    explorer.upload(phone_photo)
    explorer.shows("phone.jpg (4032×3024) replaces")
    (lab.root / "strip.jpg").write_bytes(photo(800, 200))  # a CPU takes seconds for each tile
    explorer.add("strip.jpg")
    explorer.card("phone.jpg").get_by_role("button", name="Remove").click()
    expect(explorer.card("strip.jpg")).to_be_visible()
    explorer.box.locator(".mmlab-card textarea").first.fill("Name the two colours.")
    explorer.type("temperature", "0.01")
    explorer.type("seed", "3")
    explorer.type("max_tokens", "1")
    explorer.press("Ask")
    explorer.shows("Raise max_tokens", timeout=5 * MINUTE)
    explorer.fits_one_screen("4", ["temperature", "max_tokens"])
    explorer.tab("Details")
    explorer.shows("temperature=0.01")
    trace = mmlab.tokens(chat("Name the two colours.", (800, 200)), assets.SMOL_VLM)
    explorer.shows(f"{trace.total} prompt tokens")
    assert '{"image": "strip.jpg"}' in explorer.copied_code()
    explorer.button("Ask a follow-up").dblclick()
    explorer.shows("Stale")
    expect(explorer.box.locator("select").filter(visible=True)).to_have_count(3)
    lab.reopened_view("Stale")


def test_across_releases(lab, phone_photo):
    assets.real_vllm("0.36.0")
    explorer = lab.run_notebook(5)
    explorer.fits_one_screen("5", ["case", "vLLM", "command"])
    explorer.upload(phone_photo)
    explorer.shows("phone.jpg (4032×3024) replaces")
    explorer.button("Verify").dblclick()
    explorer.shows("Real vLLM 0.36.0 raises an error, as calculated", timeout=10 * MINUTE)
    expect(explorer.button("Verify")).to_be_enabled()
    assert explorer.download(explorer.button("Save PNG")).startswith(b"\x89PNG")
    for act, label, value, before in [
        (explorer.type, "GPU", "H100", "A100"),
        (explorer.type, "transformers", "5.20.0", ""),
        (explorer.type, "command", "vllm serve guard4", explorer.control("command").input_value()),
        (explorer.choose, "vLLM", "0.9.2", "0.36.0"),
    ]:
        act(label, value)
        explorer.shows("Stale")
        expect(explorer.button("Save PNG")).to_be_disabled()
        act(label, before)
        explorer.lacks("Stale")
    explorer.choose("case", "Gemma 3: string format")
    explorer.choose("newline patch", "applied")
    explorer.choose("bisect from", "0.36.0")
    explorer.press("Bisect")
    explorer.shows("The outcome is ok", timeout=10 * MINUTE)
    explorer.shows("with mmlab's newline patch")
    lab.look(explorer.box, "5-bisect")
    assert 'fix="complete"' in explorer.copied_code()
    lab.reopened_view("The outcome is ok")


def test_bug_report(lab, phone_photo):
    explorer = lab.run_notebook(6)
    explorer.shows("encoder-hang")
    explorer.shows("Example. The box is empty")
    explorer.fits_one_screen("6", ["model", "vLLM", "GPU"])
    request = chat_curl(GEMMA, "My words")
    explorer.paste(request)
    explorer.agrees_with(mmlab.diagnose(request))
    explorer.lacks("encoder-hang")
    explorer.press("Diagnose")
    paste = f"{request}\n\nvllm serve {GEMMA} --dtype half"
    explorer.paste(paste)
    known = {"vllm": "0.9.2", "transformers": "4.53.2", "gpu": "A100", "model": "gemma3-12b"}
    for label, value in zip(("vLLM", "transformers", "GPU", "model"), known.values(), strict=True):
        explorer.type(label, value)
    explorer.choose("symptom", "the output is empty")
    explorer.agrees_with(mmlab.diagnose(paste, **known, symptom="empty"))

    link = explorer.box.get_by_role("link", name="Download mmlab-report")
    explorer.tab("Write a bug report")
    explorer.control("keep my text").check()
    explorer.press("Report")
    explorer.shows("My words")
    with zipfile.ZipFile(io.BytesIO(explorer.download(link))) as archive:
        assert "dtype-refused" in archive.read("report.md").decode()
    lab.look(explorer.box, "6-report")
    explorer.control("keep my text").uncheck()
    explorer.control("shrink the request").check()
    explorer.shows("Stale")
    expect(link).to_have_count(0)
    explorer.choose("file type", ".md")
    explorer.control("keep my images").check()
    explorer.press("Report")
    shrunk = explorer.download(link)
    assert b"dtype-refused" in shrunk
    assert b"My words" not in shrunk

    for label in ("vLLM", "transformers", "GPU", "model"):
        explorer.type(label, "")
    explorer.choose("symptom", "not given")
    explorer.paste("asdf qwer")
    explorer.shows("Cannot show this")
    expect(explorer.control("symptom")).to_have_value("not given")
    expect(link).to_have_count(0)
    explorer.lacks("dtype-refused")

    request = chat_curl(
        GUARD, {"type": "image_url", "image_url": {"url": "https://example.com/a"}}, "Hi"
    )
    (lab.root / "server.log").write_text(
        log := "INFO 07-22 09:14:02 [api_server.py:1395] vLLM API server version 0.9.2\n"
    )
    explorer.paste(request)
    explorer.upload(phone_photo, lab.root / "server.log")
    explorer.shows("phone.jpg")
    explorer.agrees_with(mmlab.diagnose([request, log], images=[phone_photo]))
    lab.look(explorer.box, "6-files")
    for name in ("phone.jpg", "server.log"):
        explorer.card(name).get_by_role("button", name="Remove").click()
    explorer.agrees_with(mmlab.diagnose(request))
    lab.reopened_view("Another GPU, release or image could give encoder-hang")


def brightest_share(light):
    """Return where the page is lit most, in fractions of its size."""
    return light.evaluate(
        """canvas => {
            const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            let best = 0;
            for (let at = 0; at < data.length; at += 4) if (data[at] > data[best]) best = at;
            const [x, y] = [(best / 4) % canvas.width, Math.floor(best / 4 / canvas.width)];
            return [(x + 0.5) / canvas.width, (y + 0.5) / canvas.height];
        }"""
    )


def test_inside_an_answer(lab):
    assets.hub_model(assets.SMOL_VLM)
    explorer = lab.run_notebook(7)
    live = explorer.box.locator(".mmlab-answer")
    expect(live.locator("[data-part=loop]")).to_be_visible()
    explorer.fits_one_screen("7", ["Replace token number"], "[data-part=light]")
    live.locator("[data-part=token]").nth(22).click()
    live.locator("[data-part=alternative]").nth(1).click()
    expect(live.locator("[data-part=fork]")).to_have_count(2, timeout=3 * MINUTE)
    explorer.shows("The second answer, from token 22")
    lab.look(explorer.box, "7-fork")


def test_pointing_and_branching_agree_with_the_api(lab, checkpoints, small_photo):
    code = f"""
import mmlab
engine = mmlab.load({str(checkpoints["gemma3"])!r}, progress=False)
request = [{{"role": "user", "content": [{{"image": {str(small_photo)!r}}}, "Hi"]}}]
answer = mmlab.inspect(engine, request, "<b>a</b> $x$ here", temperature=0, presence_penalty=2)
mmlab.explore(answer, engine=engine)"""
    exec(code.rpartition("\n")[0], names := {})
    answer, explorer = names["answer"], lab.run_code(code)
    live = explorer.box.locator(".mmlab-answer")
    tokens, details = live.locator("[data-part=token]"), live.locator("[data-part=details]")
    expect(tokens).to_have_count(len(answer.tokens))
    assert "".join(tokens.all_text_contents()) == answer.text

    tokens.nth(5).click()
    choice = live.locator("[data-part=alternative]").filter(has_not_text="▸").first
    other = next(one for one in answer.tokens[5].alternatives if one.id != answer.tokens[5].id)
    choice.click()
    branch = answer.branch(names["engine"], 5, other.id, max_tokens=40)
    first, second = (
        live.locator("[data-part=fork]").nth(side).locator("[data-part=token]") for side in (0, 1)
    )
    expect(second).to_have_count(len(branch.tokens) - 5)
    assert "".join(first.all_text_contents()) == "".join(t.text for t in answer.tokens[5:])

    lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    explorer.shows("The kernel is gone")
    for position in (0, 3):  # pointing needs no kernel
        tokens.nth(position).hover()
        token = answer.tokens[position]
        expect(details).to_contain_text(f"Token {position}: “{token.text}”")
        expect(details).to_contain_text(f"the image adds {token.image_gain:.2f} nats")
        expect(details).to_contain_text(f"{math.exp(token.alternatives[0].logprob_after):.1%}")
        box = answer.attention(position).nlargest(1, "weight").iloc[0]
        x, y = brightest_share(live.locator("[data-part=light]"))
        assert box.left <= 700 * x <= box.right
        assert box.top <= 300 * y <= box.bottom
    # anywidget complains if a script takes over two seconds to load, and then goes on.
    assert [error for error in lab.errors if "[anywidget]" not in error.message] == []

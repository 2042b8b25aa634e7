"""A real JupyterLab in Chromium, for the browser tests and the benchmark of pointing."""

import os
import re
import secrets
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

import mmlab
from mmlab.generate.engines.served import _free_port
from mmlab.real.child import Child, child_environment
from scripts.notebooks import NOTEBOOKS
from tests.support import assets
from tests.support.explorers import run_code
from tests.support.notebooks import FINDINGS

MINUTE = 60_000
expect.set_options(timeout=MINUTE)
_SETTINGS = {
    "notebook-extension/tracker": '{"windowingMode": "none"}',  # every cell stays in the page
    "apputils-extension/notification": '{"fetchNews": "false", "checkForUpdates": false}',
}
SCREEN = {"width": 1366, "height": 768}  # a small laptop's, with the file browser open
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
_SCROLL_TO_TOP = "part => part.scrollIntoView({block: 'start'})"
# Unlike a bounding box, this counts what a scrolling parent cuts off.
_SHARE_IN_VIEW = """part => new Promise(done => new IntersectionObserver(
    ([entry]) => done(entry.boundingClientRect.height && entry.intersectionRatio)).observe(part))"""
_PANEL = "window.jupyterapp.shell.currentWidget"


@contextmanager
def start_lab(root):
    names = ("chromium", "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if not chromium:
        assets.unavailable("Chromium", "it is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        with _lab_in(browser, root, sys.executable, "--LabApp.extension_manager=readonly") as lab:
            yield lab
        browser.close()


@contextmanager
def _lab_in(browser, root, python, *options):
    """The server keeps Jupyter's own limit on a message's size."""
    names = ("_CONFIG", "_RUNTIME", "LAB_SETTINGS", "LAB_WORKSPACES")
    folders = {f"JUPYTER{name}_DIR": str(root / name) for name in names}
    for name, text in _SETTINGS.items():
        path = root / "LAB_SETTINGS" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(text)
    command = [str(python), "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--allow-root"]
    command += [f"--port={_free_port(None)}", "--expose-app-in-browser", *options]
    token = secrets.token_hex()
    env = child_environment(folders | {"JUPYTER_TOKEN": token, "MMLAB_PROGRESS": "0"})
    env["PYTHONPATH"] = str(Path(mmlab.__file__).parents[1])  # kernels import the copy under test
    with Child(command, env, root) as server, browser.new_context(viewport=SCREEN) as context:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", server.log)):
            assert server.wait(0.2) is None, server.log
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(MINUTE)
        yield Lab(root, context, f"{address[0]}/lab?reset&token={token}")


class Lab:
    """One page. Notebooks are opened in it one at a time."""

    def __init__(self, root, context, address):
        self.root, self.page, self._address = root, context.new_page(), address
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.load()

    def load(self):
        self.page.goto(self._address)
        self.page.wait_for_function("window.jupyterapp?.restored")
        expect(self.page.locator(".jp-FileBrowser")).to_be_visible()

    def command(self, name, **arguments):
        run = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(run, [name, arguments])

    def open(self, name):
        self.name = name
        self.command("docmanager:open", path=name)
        # A status is only sent with a reply, so ask again in case the page missed the first one.
        is_idle = f"""() => {{
            const kernel = {_PANEL}?.sessionContext?.session?.kernel;
            if (kernel?.status === "idle") return true;
            if (kernel?.connectionStatus === "connected") kernel.requestKernelInfo().catch(() => {{}});
            return false;
        }}"""
        self.page.wait_for_function(is_idle, polling=1000, timeout=2 * MINUTE)

    def run(self, name, notebook):
        """Run All, and return the explorer."""
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        for cell in code:
            cell.outputs, cell.execution_count = [], None
        nbformat.write(notebook, self.root / name)
        self.open(name)
        self.command("notebook:run-all-cells")
        problems = self.page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
        assert problems.all_inner_texts() == [], problems.all_inner_texts()
        expect(self.page.locator(".jp-CodeCell .jp-InputPrompt").last).to_have_text(
            f"[{len(code)}]:"
        )
        return Explorer(self)

    def run_notebook(self, number):
        (path,) = (path for path in NOTEBOOKS if path.name.startswith(f"{number}-"))
        explorer = self.run(path.name, nbformat.read(path, as_version=4))
        for finding in FINDINGS[str(number)]:
            expect(
                self.page.locator(".jp-OutputArea-output", has_text=finding).first
            ).to_be_attached()
        title, picture = (self.page.locator(f".jp-Cell {tag}").first for tag in ("h1", "img"))
        fix = self.page.locator(".jp-MarkdownCell").first.locator("strong").first
        # The lines on access and on the loaded model can push a figure's footer out of view.
        hidden = self.hidden_parts(title, title, fix) + self.hidden_parts(title, picture, share=0.7)
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{number}-first-screen.png"))
        assert not hidden, f"not on the first screen: {hidden}"
        return explorer

    def run_code(self, code):
        kernel = {"name": "python3", "display_name": "Python 3"}
        cells = [nbformat.v4.new_code_cell(code)]
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        return self.run(f"{secrets.token_hex(4)}.ipynb", notebook)

    def close(self):
        """Shut the kernel down and close the notebook, without saving."""
        self.page.evaluate(
            f"""async () => {{
                const panel = {_PANEL};
                if (!panel?.sessionContext) return;
                await panel.sessionContext.shutdown();
                panel.dispose();
            }}"""
        )

    def reopened_view(self, *texts):
        """Save, shut down and open again. Returns what stands in the explorer's place."""
        copies = self.page.locator(".mmlab-saved")
        copy = copies.first
        for text in texts:
            expect(copy).to_contain_text(text)
        expect(copy).to_be_hidden()
        self.page.evaluate(f"{_PANEL}.context.save()")
        self.close()
        self.open(self.name)
        output = self.page.locator(".jp-OutputArea", has=copies).first
        expect(output).to_contain_text("model not found")  # JupyterLab has given up on the widget
        assert "Error" not in output.inner_text()
        expect(copy).to_contain_text(texts[-1], use_inner_text=True)
        expect(copy).to_be_visible()
        return output

    def look(self, part, name):
        """Nothing may be clipped, down to 1024 px. SCREENSHOTS=folder saves both themes."""
        clipped = "all => all.filter(e => e.scrollWidth > e.clientWidth + 2).map(e => e.innerText.slice(0, 80))"
        boxes = self.page.locator(".jp-OutputArea-output, .mmlab-explorer .widget-box")
        for width in (1024, SCREEN["width"]):
            self.page.set_viewport_size(SCREEN | {"width": width})
            self.page.evaluate(_TWO_FRAMES)
            assert not (cut := boxes.evaluate_all(clipped)), (width, cut)
            if folder := os.environ.get("SCREENSHOTS"):
                for theme in ("Dark", "Light"):
                    self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
                    time.sleep(2)
                    part.evaluate(_SCROLL_TO_TOP)
                    self.page.screenshot(path=Path(folder, f"{name}-{width}-{theme}.png"))

    def hidden_parts(self, top, *parts, share=0.99):
        """Scroll `top` to the top, and return the parts of which less than `share` is in view."""
        top.evaluate(_SCROLL_TO_TOP)
        return [str(part) for part in parts if part.evaluate(_SHARE_IN_VIEW) < share]

    def reload(self):
        """Load the page again, as F5 does. The kernel lives on."""
        self.load()
        self.open(self.name)

    def stored(self):
        """Save the notebook, and return the file's text."""
        self.page.evaluate(f"{_PANEL}.context.save()")
        return (self.root / self.name).read_text()

    def start_cell(self, code):
        """Run code in a new last cell without waiting for it, and return its outputs."""
        self.page.evaluate(
            f"""code => {{
                const notebook = {_PANEL}.content;
                notebook.model.sharedModel.addCell({{cell_type: "code", source: code}});
                notebook.activeCellIndex = notebook.widgets.length - 1;
                window.jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            code,
        )
        expect(self.page.locator(".jp-CodeCell .jp-InputPrompt").last).to_have_text("[*]:")
        return self.page.locator(".jp-CodeCell .jp-OutputArea").last

    def another(self, root, python):
        """Start another environment's JupyterLab in the same browser."""
        return _lab_in(self.page.context.browser, root, python)

    def kernel(self, action):
        self.page.evaluate(f"{_PANEL}.sessionContext.session.kernel.{action}().then(() => null)")


class Explorer:
    """The live explorer of the open notebook, as a reader works it."""

    def __init__(self, lab, number=0):
        self.lab, self.page, self._number = lab, lab.page, number
        self.box = lab.page.locator(".mmlab-explorer").nth(number)
        expect(self.box).to_be_visible()

    def next(self):
        return Explorer(self.lab, self._number + 1)

    def wait_for_new_result(self):
        expect(self.box).not_to_contain_text("Stale", timeout=5 * MINUTE)
        expect(self.box).not_to_have_class(re.compile("mmlab-running"), timeout=5 * MINUTE)

    def fits_one_screen(self, name, controls, picture="img", fix=".mmlab-fix"):
        """The controls, the verdict, its fix and the picture are in view together."""
        picture = self.box.locator(f".mmlab-pane {picture}").first
        expect(picture).to_be_visible()
        expect(self.box.locator(".mmlab-pane.mmlab-stale")).to_have_count(0)
        texts = [
            self.box.locator(f"{part} .widget-html-content > div")
            for part in (".mmlab-verdict", fix)
        ]
        texts = [text.filter(has_text=re.compile(r"\w")).last for text in texts]
        parts = [*map(self.control, controls), *texts, picture, self.box.locator(".mmlab-controls")]
        if fix == ".mmlab-fixes":
            parts[-3] = self.box.locator(fix)
        assert not (hidden := self.lab.hidden_parts(self.box, *parts)), hidden
        assert picture.bounding_box()["height"] > 80, "the picture is too small to read"
        self.lab.look(self.box, name)

    def tab(self, title):
        self.box.locator(".mmlab-tabs button", has_text=title).first.click()
        expect(self.box.locator(".mmlab-tabs .mod-active")).to_contain_text(title)

    def card(self, name):
        return self.box.locator(".mmlab-card", has_text=name).first

    def add(self, path_or_size):
        self.type(self.box.get_by_placeholder("Add by path or size"), path_or_size)

    def shows(self, text, **options):
        expect(self.box).to_contain_text(text, use_inner_text=True, **options)

    def lacks(self, text):
        expect(self.box).not_to_contain_text(text, use_inner_text=True)

    def control(self, label):
        return self.box.get_by_label(label, exact=True).filter(visible=True).first

    def button(self, name):
        return self.box.get_by_role("button", name=name, exact=isinstance(name, str)).first

    def press(self, name):
        self.button(name).click()

    def type(self, box, text):
        box = self.control(box) if isinstance(box, str) else box
        box.fill(text)
        box.blur()

    def choose(self, label, option):
        self.control(label).select_option(option)

    def paste(self, text):
        self.type(self.box.locator(".mmlab-paste textarea").first, text)

    def upload(self, *paths, button="Add photos or videos"):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files(paths)

    def download(self, control):
        with self.page.expect_download() as download:
            control.click()
        return Path(download.value.path()).read_bytes()

    def copied_code(self):
        self.tab("Code")
        self.box.get_by_role("button", name=re.compile("Copy code|Copied")).first.click()
        return self.page.evaluate("navigator.clipboard.readText()")

    def agrees_with(self, result):
        """The verdict on the screen is the result's own."""
        expect(self.box.locator(".mmlab-verdict", has_text=result.summary[:2000])).to_be_visible()
        expect(self.box.locator(".mmlab-footer")).to_contain_text(str(result.basis))

    def draws(self, figure):
        """Save PNG gives this figure, and so does the copied code."""
        from mmlab.show.canvas import to_png

        saved = self.download(self.button("Save PNG"))
        assert saved == to_png(figure)
        assert saved == to_png(run_code(self.copied_code())[1])

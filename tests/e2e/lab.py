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
_PANEL = "window.jupyterapp.shell.currentWidget"


@contextmanager
def start_lab(root):
    """The server keeps Jupyter's own limit on a message's size."""
    names = ("chromium", "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if not chromium:
        assets.unavailable("Chromium", "it is not on the PATH")
    names = ("_CONFIG", "_RUNTIME", "LAB_SETTINGS", "LAB_WORKSPACES")
    folders = {f"JUPYTER{name}_DIR": str(root / name) for name in names}
    for name, text in _SETTINGS.items():
        path = root / "LAB_SETTINGS" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(text)
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--allow-root"]
    command += [f"--port={_free_port(None)}", "--expose-app-in-browser"]
    command += ["--LabApp.extension_manager=readonly"]
    token = secrets.token_hex()
    env = child_environment(folders | {"JUPYTER_TOKEN": token, "MMLAB_PROGRESS": "0"})
    env["PYTHONPATH"] = str(Path(mmlab.__file__).parents[1])  # kernels import the copy under test
    with Child(command, env, root) as server, sync_playwright() as playwright:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", server.log)):
            assert server.wait(0.2) is None, server.log
        browser = playwright.chromium.launch(executable_path=chromium)
        context = browser.new_context(viewport={"width": 1024, "height": 900})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(MINUTE)
        yield Lab(root, context, f"{address[0]}/lab?reset&token={token}")
        browser.close()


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
        self.page.evaluate("window.jupyterapp.shell.collapseLeft()")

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
        for finding in FINDINGS[path.name[0]]:
            expect(
                self.page.locator(".jp-OutputArea-output", has_text=finding).first
            ).to_be_attached()
        assert self.page.locator(".jp-OutputArea-output img").count()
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

    def reopened_view(self, text):
        """Save, shut down and open again. Returns what stands in the explorer's place."""
        copies = self.page.locator(".mmlab-saved")
        copy = copies.first
        expect(copy).to_contain_text(text)
        expect(copy).to_be_hidden()
        self.page.evaluate(f"{_PANEL}.context.save()")
        self.close()
        self.open(self.name)
        output = self.page.locator(".jp-OutputArea", has=copies).first
        expect(output).to_contain_text("model not found")  # JupyterLab has given up on the widget
        assert "Error" not in output.inner_text()
        expect(copy).to_contain_text(text, use_inner_text=True)
        expect(copy).to_be_visible()
        return output

    def look(self, part, name):
        """Nothing may be clipped at 1024 px. SCREENSHOTS=folder saves `part` in both themes."""
        clipped = "all => all.filter(e => e.scrollWidth > e.clientWidth + 2).map(e => e.innerText.slice(0, 80))"
        boxes = self.page.locator(".jp-OutputArea-output, .mmlab-explorer .widget-box")
        assert boxes.evaluate_all(clipped) == []
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.set_viewport_size({"width": 1024, "height": 3000})
            for theme in ("Dark", "Light"):
                self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
                time.sleep(2)
                part.screenshot(path=Path(folder, f"{name}-{theme}.png"))
            self.page.set_viewport_size({"width": 1024, "height": 900})


class Explorer:
    """The live explorer of the open notebook, as a reader works it."""

    def __init__(self, lab):
        self.lab, self.page = lab, lab.page
        self.box = lab.page.locator(".mmlab-explorer").first
        expect(self.box).to_be_visible()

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

    def upload(self, *paths, button="Upload photos or files"):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files(paths)

    def download(self, control):
        with self.page.expect_download() as download:
            control.click()
        return Path(download.value.path()).read_bytes()

    def copied_code(self):
        self.box.get_by_role("button", name=re.compile("Copy code|Copied")).first.click()
        return self.page.evaluate("navigator.clipboard.readText()")

    def agrees_with(self, result):
        """The screen has each line of the result's own view."""
        lines = self.page.evaluate(
            """html => {
                const page = new DOMParser().parseFromString(html, "text/html");
                return [...page.body.firstElementChild.children].map(each => each.textContent);
            }""",
            mmlab.html(result),
        )
        for line in lines:
            expect(self.box.locator(".widget-html", has_text=line[:5000]).first).to_be_visible()

    def draws(self, figure):
        """Save PNG gives this figure, and so does the copied code."""
        from mmlab.show.canvas import to_png

        saved = self.download(self.button("Save PNG"))
        assert saved == to_png(figure)
        assert saved == to_png(run_code(self.copied_code())[1])

"""Writes a report's files: Markdown, HTML, notebook, scripts, JSON and the zip of them all."""

import base64
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted
from mmlab.core.result import Result
from mmlab.core.storage import undamaged
from mmlab.portable.cell import carrying, folded, set_up_source
from mmlab.portable.package import packed
from mmlab.read.case import read_case
from mmlab.reports import bug_form, images
from mmlab.reports.no_gpu_script import no_gpu_script
from mmlab.reports.script import script_of
from mmlab.reports.stored import NOTEBOOK_DATA, Contents, from_json, to_json
from mmlab.show.canvas import to_png
from mmlab.show.catalogue import blocks_of, draw
from mmlab.show.to_html import render, to_html
from mmlab.show.to_markdown import escape, to_markdown
from mmlab.show.to_text import to_text

NO_GPU = "_no_gpu.py"
_LONGEST_ISSUE = 65_536  # characters, on GitHub
_NEEDS_MMLAB = "To run this again you need mmlab, or its wheel beside this notebook."
_CARRIES_MMLAB = "This notebook carries the reporter's copy of mmlab, so it runs by itself."
_OPEN_DATA = "import json\n\nimport mmlab\n\nresults = mmlab.open_report(json.loads(DATA)).results"
_DIAGNOSE = "mmlab.diagnose(found.request, serve=found.deployment)"
_RECALCULATED = "The same case, recalculated. `mmlab.verify(again)` runs it on the real release."
_NOT_RECALCULATED = (
    "This finding depends on something that a report leaves out, such as the log or the model's "
    "own files, so it is not recalculated here."
)


def _markdown(contents: Contents) -> str:
    text, left_out = f"## {bug_form.tag(contents)}{escape(bug_form.heading(contents)[:300])}\n", 0
    for title, blocks in bug_form.sections(contents):
        for piece in (f"### {title}", *(to_markdown([block]) for block in blocks)):
            # Whole blocks only, so that no code fence is left open. Bytes are the stricter count.
            if len((text + piece).encode(errors="replace")) < _LONGEST_ISSUE - 300:
                text += f"\n{piece}\n"
            else:
                left_out += 1
    if left_out:
        text += f"\n{counted(left_out, 'block')} did not fit; the .html report is complete.\n"
    return text


def _figure(result: Result) -> str | None:
    """Return a result's default figure as a base64 PNG, if it has one."""
    try:
        return base64.b64encode(to_png(draw(result))).decode()
    except MmlabError:  # this result has nothing to draw
        return None


def _page(contents: Contents) -> str:
    figures = [(result.summary[:300], _figure(result)) for result in contents.results]
    return render(
        "page.html",
        title=bug_form.heading(contents),
        pictures=[(description, png) for description, png in figures if png],
        sections=bug_form.sections(contents),
    )


def _cell_output(result: Result) -> dict[str, str]:
    blocks = blocks_of(result)
    return {"text/html": to_html(blocks), "text/plain": to_text(blocks)}


def _recalculated(diagnosis: Diagnosis, contents: Contents) -> Diagnosis | None:
    """Return a fresh diagnosis, unless it would seem to contradict the report."""
    if not diagnosis.deployment.model:
        return None
    case = read_case(diagnosis.request, serve=diagnosis.deployment)
    again, finding = diagnose_case(case), contents.finding
    return again if not finding or finding.code in again.codes else None


def _notebook(contents: Contents, standalone: bool = False) -> str:
    """Return a notebook with its outputs. It holds its own data, so it runs anywhere."""
    from nbformat import v4

    data = to_json(contents).decode()
    contents = from_json(json.loads(data), "The report")  # the outputs show what the cells load
    needs = _CARRIES_MMLAB if standalone else _NEEDS_MMLAB
    cells = [v4.new_markdown_cell(f"## {escape(contents.title)}\n{needs}")]

    def add_code(source: str, output: dict[str, str] | None = None, **options: Any) -> None:
        count = sum(cell.cell_type == "code" for cell in cells) + 1
        outputs = [v4.new_output("execute_result", output, execution_count=count)] if output else []
        cells.append(v4.new_code_cell(source, execution_count=count, outputs=outputs, **options))

    set_up = set_up_source()
    if standalone:
        set_up = carrying(set_up, packed(with_notebooks=False))
    add_code(set_up, metadata=folded())
    add_code(NOTEBOOK_DATA.format(data), metadata=folded())
    add_code(_OPEN_DATA)
    for index, result in enumerate(contents.results):
        if png := _figure(result):
            add_code(f"mmlab.plot(results[{index}])", {"image/png": png, "text/plain": "<Figure>"})
        add_code(f"results[{index}]", _cell_output(result))
    if diagnosis := contents.diagnosis:
        again = _recalculated(diagnosis, contents)
        cells.append(v4.new_markdown_cell(_RECALCULATED if again else _NOT_RECALCULATED))
        if again:
            index = contents.results.index(diagnosis)
            add_code(f"found = results[{index}]\nagain = {_DIAGNOSE}\nagain", _cell_output(again))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return str(v4.writes(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}))) + "\n"


def _no_gpu_script(contents: Contents) -> str | None:
    harness = contents.reproduction and contents.reproduction.harness
    return no_gpu_script(harness) if harness else None


_WRITERS: dict[str, Callable[[Contents], str | None]] = {
    ".md": _markdown,
    ".py": script_of,
    NO_GPU: _no_gpu_script,
    ".html": _page,
    ".json": lambda contents: to_json(contents).decode(),
}


def _zip(contents: Contents, standalone: bool) -> bytes:
    """Return all files as a zip. Each kept image is one member, to which the others refer."""
    results, reproduction = images.without_pixels((contents.results, contents.reproduction))
    without_images = replace(contents, results=results, reproduction=reproduction)
    members = {f"report{ending}": write_file(contents, ending) for ending in (".md", ".py", NO_GPU)}
    members["report.ipynb"] = write_file(without_images, ".ipynb", standalone)
    members["report.html"] = write_file(contents, ".html")
    members["report.json"] = to_json(contents, embeds_images=False)
    members |= images.take_out(contents.results)[1]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            if data is not None:
                member = zipfile.ZipInfo(name)  # without a time, which would reveal a time zone
                member.external_attr = 0o644 << 16
                archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def write_file(contents: Contents, ending: str, standalone: bool = False) -> bytes | None:
    """Return the file with this ending, or None if the report has no such script."""
    if ending == ".zip":
        return _zip(contents, standalone)
    with undamaged("The report"):
        text = _notebook(contents, standalone) if ending == ".ipynb" else _WRITERS[ending](contents)
    return None if text is None else text.encode(errors="replace")

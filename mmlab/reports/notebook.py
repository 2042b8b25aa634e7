"""A report as a notebook with its outputs, which holds its own data and so runs anywhere."""

import base64
import json
from typing import Any

from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.result import Result
from mmlab.core.storage import undamaged
from mmlab.read.case import read_case
from mmlab.read.text import parse_value
from mmlab.reports.contents import Contents, from_json, to_json
from mmlab.reports.documents import picture
from mmlab.show.catalogue import blocks_of
from mmlab.show.to_html import to_html
from mmlab.show.to_markdown import escape
from mmlab.show.to_text import to_text

_DATA = "DATA = "
_AGAIN = "mmlab.diagnose(found.request, model=found.public_model, serve=found.deployment)"
_NOT_AGAIN = (
    "This finding rests on what a report leaves out, such as the log or the model's own files, "
    "so it is not calculated afresh here."
)


def _view(result: Result) -> dict[str, str]:
    blocks = blocks_of(result)
    return {"text/html": to_html(blocks), "text/plain": to_text(blocks)}


def _diagnosed_again(found: Diagnosis, finding: Finding | None) -> Diagnosis | None:
    """None where a fresh calculation would seem to deny the report's finding."""
    if not found.public_model:
        return None
    again = diagnose_case(
        read_case(found.request, model=found.public_model, serve=found.deployment)
    )
    return again if finding is None or finding.code in again.codes else None


def notebook(contents: Contents) -> str:
    from nbformat import v4

    data = to_json(contents).decode()
    contents = from_json(json.loads(data), "The report")  # the outputs are of what the cells load
    cells = [
        v4.new_markdown_cell(f"## {escape(contents.title)}\nTo run this again, install mmlab.")
    ]

    def run(source: str, output: dict[str, str] | None = None, **options: Any) -> None:
        count = sum(cell.cell_type == "code" for cell in cells) + 1
        outputs = [v4.new_output("execute_result", output, execution_count=count)] if output else []
        cells.append(v4.new_code_cell(source, execution_count=count, outputs=outputs, **options))

    run(f"{_DATA}{data!r}  # noqa: E501", metadata={"jupyter": {"source_hidden": True}})
    run("import json\n\nimport mmlab\n\nresults = mmlab.open_report(json.loads(DATA)).results")
    for index, result in enumerate(contents.results):
        if png := picture(result):
            run(
                f"mmlab.plot(results[{index}])",
                {"image/png": base64.b64encode(png).decode(), "text/plain": "<Figure>"},
            )
        run(f"results[{index}]", _view(result))
    found, plan = contents.diagnosis, contents.reproduction
    if found and (again := _diagnosed_again(found, plan.finding if plan else None)):
        cells.append(
            v4.new_markdown_cell("Calculated afresh. `mmlab.verify(again)` runs the real release.")
        )
        run(
            f"found = results[{contents.results.index(found)}]\nagain = {_AGAIN}\nagain",
            _view(again),
        )
    elif found:
        cells.append(v4.new_markdown_cell(_NOT_AGAIN))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return str(v4.writes(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}))) + "\n"


def embedded_data(document: Any, where: object) -> Any:
    """The report inside such a notebook, read as a literal."""
    for cell in document["cells"] if isinstance(document["cells"], list) else ():
        source = cell.get("source") if isinstance(cell, dict) else None
        text = "".join(map(str, source)) if isinstance(source, list) else str(source)
        if text.startswith(_DATA):
            # Not by Python's parser: with images, the literal is too long for that.
            with undamaged(where):
                literal = text.removeprefix(_DATA).removesuffix("  # noqa: E501")[1:-1]
                return parse_value(literal.encode().decode("unicode_escape"), str(where))
    raise MmlabError(f"{where} is a notebook, but not an mmlab report.")

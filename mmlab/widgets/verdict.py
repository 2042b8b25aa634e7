"""What stands under an explorer's headline: the fix, and the findings that the headline omits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.facts import read_facts
from mmlab.core.finding import Finding, headline_findings
from mmlab.core.messages import Text
from mmlab.core.result import CaseResult
from mmlab.core.trace import Trace
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of


def _fix(finding: Finding, result: CaseResult) -> b.Line:
    if isinstance(result, Trace) and finding.code == result.cause and result.workaround:
        return b.Line("Fix", result.workaround)
    return b.Line("Fix (checked by calculation)" if finding.passing else "Advice", finding.fix)


def other_findings(result: CaseResult) -> list[b.Block]:
    """Return a line that names the errors and warnings outside the headline, if there are any."""
    in_headline = headline_findings(result.findings)
    names = dict.fromkeys(
        f"{finding.code} ({finding.severity})"
        for finding in result.findings
        if finding not in in_headline and finding.severity != "note" and not finding.hypothetical
    )
    return [b.Line("Also, under Details", ", ".join(names))] if names else []


def advice_blocks(result: Any) -> list[b.Block]:
    """Return the fix for each finding in the headline, or else the lines that follow it."""
    if not isinstance(result, CaseResult):
        return [block for block in blocks_of(result)[1:2] if isinstance(block, b.Line)]
    fixes = dict.fromkeys(_fix(finding, result) for finding in headline_findings(result.findings))
    return [*fixes, *other_findings(result)]


def _reworded(text: Any, templates: dict[str, str]) -> Any:
    if not isinstance(text, Text):
        return text
    values = {name: _reworded(value, templates) for name, value in text.values.items()}
    return Text(templates.get(text.template, text.template), **values)


def _screen_templates() -> Iterable[tuple[str, str]]:
    for key, on_screen in read_facts("explorer-wording.toml").items():
        topic, name = key.split(".")
        yield read_facts(f"messages/{topic}.toml")[name], on_screen


def in_screen_words(result: Any) -> Any:
    """Return the result with advice that names an explorer's controls, and not arguments."""
    if not isinstance(result, CaseResult):
        return result
    templates = dict(_screen_templates())
    findings = (replace(item, fix=_reworded(item.fix, templates)) for item in result.findings)
    result = replace(result, findings=tuple(findings))
    if isinstance(result, Diagnosis):
        return replace(result, sharpen=tuple(_reworded(text, templates) for text in result.sharpen))
    return result

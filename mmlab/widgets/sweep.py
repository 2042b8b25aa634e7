"""The explorer of a sweep: its prompts, its settings as lines of text, and a Generate button."""

import ast
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import ipywidgets as w

from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.request import Request, user_turn
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.faults import FAULTS
from mmlab.generate.engines.settings import SAMPLING_NAMES, Settings, format_settings
from mmlab.generate.prompt_set import ONE_PROMPT
from mmlab.generate.runs import Run
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_plan import BASELINE, expand_grid, output_settings, split_axes
from mmlab.generate.sweep_runner import CURRENT_SWEEP
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of
from mmlab.show.generation import marked_text
from mmlab.show.sweep import growing_blocks
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import button, choice, field, number_in, reveal, row, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.spelling import literal

_HINT = "One setting per line. A list makes a grid: temperature=[0, 0.7], top_p=[0.9, 1]"
_REDRAW_SECONDS = 0.3


def write_line(name: str, settings: Settings, default_max_tokens: int) -> str:
    """Return a setting as a line such as `warm: temperature=0.7, top_p=0.9`."""
    values = settings.shown()
    if settings.max_tokens != default_max_tokens:
        values["max_tokens"] = settings.max_tokens
    # A grid's row is named by its values. With both on the line, editing the name would do nothing.
    in_name = _parse_keywords(name) or {}
    is_true = all(getattr(settings, key, None) == value for key, value in in_name.items())
    arguments = format_settings(values)
    if name == arguments or (in_name and is_true and values.keys() <= in_name.keys()):
        return name
    if in_name and is_true:
        return format_settings(in_name | values)
    return f"{name}: {arguments}"


def _parse_keywords(text: str) -> dict[str, Any] | None:
    """Return the values of keyword arguments that are all literals, or else None."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(key.arg for key in call.keywords):
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return None


def _read_line(line: str) -> dict[str, dict[str, Any]]:
    # Both a name and a value may contain colons, so try each colon as the separator.
    for start in (0, *(colon.end() for colon in re.finditer(":", line))):
        values = _parse_keywords(line[start:])
        if values is not None:
            axes, constants = split_axes(values)
            default_name = format_settings(constants) if axes else line
            name = line[:start].removesuffix(":").strip() or default_name
            return expand_grid({name: constants}, axes)
    raise MmlabError(f"Cannot read {clip(line)}. Write a line as: warm: temperature=0.7, top_p=0.9")


def read_lines(text: str) -> dict[str, dict[str, Any]]:
    """Return the named settings that the lines describe."""
    settings: dict[str, dict[str, Any]] = {}
    for line in filter(None, map(str.strip, text.splitlines())):
        for name, values in _read_line(line).items():
            if name in settings:
                raise MmlabError(f"Two settings are named {clip(name)}. Rename one.")
            settings[name] = values
    if not settings:
        raise MmlabError("There are no settings. Write a line such as: greedy: temperature=0")
    return settings


def _write_seeds(seeds: tuple[int, ...]) -> str:
    return str(len(seeds) if seeds == tuple(range(len(seeds))) else list(seeds))


def _read_seeds(text: str) -> int | list[int]:
    if not re.fullmatch(r"\s*\[?\s*(-?[0-9]{1,19}\b[\s,]*)+\]?\s*", text):
        raise MmlabError(f"seeds is a count such as 4, or a list such as [7, 9], not {clip(text)}.")
    numbers = list(map(int, re.findall(r"-?\d+", text)))
    return numbers if len(numbers) > 1 or "[" in text else numbers[0]


def _without_settings(request: Request) -> Request:
    """Drop the body's settings, which would replace the neutral values that a line omits."""
    return request.without_options(*(name for name in SAMPLING_NAMES if name != "temperature"))


def _rows_of_first_engine(sweep: Sweep) -> dict[str, Settings]:
    """Return the settings under the names that they have before an engine's is added."""
    first = next(iter(sweep.engines.values()), "")
    return {
        name.removeprefix(first).removeprefix(", ") or format_settings(settings.shown()): settings
        for name, settings in sweep.settings.items()
        if sweep.engines.get(name, "") == first
    }


def _run_name(sweep: Sweep, run: Run) -> str:
    prefix = f"{run.prompt} · " if sweep.prompts else ""
    return f"{prefix}{run.setting} · seed {run.seed}: {run.reading.label}"


class _PromptSet:
    """Several named requests, of which the editor shows one at a time."""

    def __init__(self, explorer: Explorer, prompts: dict[str, Request]) -> None:
        self._names, self._requests, self._index = list(prompts), list(prompts.values()), 0
        self._is_updating = False
        self.editor = RequestEditor(explorer, self._requests[0])
        self._picker = choice("prompt", self._names, self._names[0], 260)
        self._name = field("name", self._names[0], 240)
        self._remove_button = button("Remove this prompt", lambda: explorer.act(self._remove))
        add_button = button("+ prompt", lambda: explorer.act(self._add))

        def on_change(action: Callable[[], None]) -> Callable[[object], None]:
            return lambda _: None if self._is_updating else explorer.act(action)

        self._picker.observe(on_change(self._switch), "index")
        self._name.observe(on_change(self._rename), "value")
        explorer.controls |= {"editing": self._picker, "name": self._name, "add prompt": add_button}
        controls = row(self._picker, self._name, add_button, self._remove_button)
        self.widget = w.VBox([controls, self.editor.widget])
        self._update_controls()

    def requests(self) -> dict[str, Request]:
        """Return all prompts, after saving the editor's changes."""
        self._requests[self._index] = self.editor.request()
        return dict(zip(self._names, self._requests, strict=True))

    def _update_controls(self) -> None:
        self._is_updating = True
        self._picker.options = tuple(self._names)
        self._picker.index = self._index
        self._name.value = self._names[self._index]
        self._is_updating = False
        for control in (self._picker, self._name, self._remove_button):
            reveal(control, len(self._names) > 1)

    def _open(self, index: int) -> None:
        self._index = index
        self.editor.load(self._requests[index], is_own=True)

    def _switch(self) -> None:
        try:
            self.requests()  # raises for an invalid edit, whose prompt then stays open
            self._open(self._picker.index)
        finally:
            self._update_controls()

    def _rename(self) -> None:
        name = self._name.value.strip()
        is_taken = name in self._names and name != self._names[self._index]
        if name and not is_taken:
            self._names[self._index] = name
        self._update_controls()
        if is_taken:
            raise MmlabError(f"Another prompt is named {clip(name)}.")

    def _add(self) -> None:
        self.requests()
        numbered = (f"prompt {number}" for number in count(len(self._names) + 1))
        self._names.append(next(name for name in numbered if name not in self._names))
        self._requests.append(user_turn("Write a poem about rain."))
        self._open(len(self._names) - 1)
        self._update_controls()

    def _remove(self) -> None:
        del self._names[self._index], self._requests[self._index]
        self._open(max(0, self._index - 1))
        self._update_controls()


class SweepExplorer(Explorer):
    def __init__(
        self,
        sweep: Sweep,
        engine: Engine | Mapping[str, Engine] | None = None,
        score: Callable[..., float] | None = None,
    ) -> None:
        if engine is None:
            raise MmlabError(
                "Pass the engine to generate with: mmlab.explore(runs, engine=engine)."
            )
        super().__init__(sweep)
        self._engine, self._score = engine, score
        prompts = {name: _without_settings(request) for name, request in sweep.requests.items()}
        self._prompt_set = _PromptSet(self, prompts)
        self.editor = self._prompt_set.editor
        self._expected = sweep.expected
        rows = _rows_of_first_engine(sweep)
        baseline = rows.get(BASELINE, Settings())
        self._shared_settings = output_settings(baseline.changed()) | baseline.resolution()
        settings = self._setting_controls(rows, sweep.seeds)
        kind = "heatmap" if sweep.prompts else "grid"
        self._view = self.view("errors" if sweep.expected else kind, lead=1)
        self._view.show(sweep, Named("explorer.result", sweep))
        self._view.call = self._call()
        self.growing, self._next_redraw = w.HTML(), 0.0
        self._listed_sweep: Sweep | None = None
        self._details = self._detail_controls()
        self._result_box = w.VBox([self._view.widget, self._details])
        generate = row(self.slow("Generate", self._call, self._view), self.progress)
        self.lay_out(
            self._prompt_set.widget, settings, self.note, generate, self.growing, self._result_box
        )

    def _setting_controls(self, rows: dict[str, Settings], seeds: tuple[int, ...]) -> Any:
        max_tokens = max(settings.max_tokens for settings in rows.values())
        lines = [
            write_line(name, settings, max_tokens)
            for name, settings in rows.items()
            if name != BASELINE
        ]
        box = w.Textarea("\n".join(lines), rows=min(len(lines), 12) + 1, layout={"width": "95%"})
        controls = {
            "seeds": field("seeds", _write_seeds(seeds), 140),
            "max_tokens": field("max_tokens", max_tokens, 170),
            "baseline": tick("a row with the model's defaults", BASELINE in rows),
            "fault": choice("fault", {"none": None} | {name: name for name in FAULTS}, None, 200),
        }
        reveal(controls["fault"], isinstance(self._engine, Engine))
        added = [self.add(name, control) for name, control in controls.items()]
        return w.VBox([w.HTML(to_html([b.Small(_HINT)])), self.add("settings", box), row(*added)])

    def _detail_controls(self) -> Any:
        """Return what is shown under the view: any answer in full, the files and the advice."""
        self.answer, self.advice = w.HTML(), w.HTML()
        picker = self.controls["answer"] = choice("full answer", {"…": None}, None, 560)
        picker.observe(lambda _: self._show_answer(), "value")
        save = self.controls["csv"] = button(
            "Save CSV", lambda: self._view.download.start("mmlab-sweep.csv", self.result.to_csv())
        )
        save_all = self.controls["json"] = button(
            "Save JSON",
            lambda: self._view.download.start("mmlab-sweep.json", self.result.to_json()),
        )
        return w.VBox([row(picker, save, save_all), self.answer, self.advice])

    def prompts(self) -> dict[str, Request]:
        return self._prompt_set.requests()

    def _prompt_arguments(self) -> dict[str, Any]:
        prompts = self.prompts()
        literals = {name: literal(request) for name, request in prompts.items()}
        expected = {name: text for name, text in self._expected.items() if name in prompts} or None
        if list(prompts) == [ONE_PROMPT]:
            return {"request": literals[ONE_PROMPT], "expected": expected}
        if any(isinstance(value, Named) for value in literals.values()):
            return {"prompts": Named("explorer.prompts()", prompts), "expected": expected}
        return {"prompts": literals, "expected": expected}

    def _call(self) -> Call:
        controls, engine = self.controls, Named("engine", self._engine)
        fault = controls["fault"].value
        return api(
            "sweep",
            engine.call("with_fault", fault) if fault else engine,
            **self._prompt_arguments(),
            settings=read_lines(controls["settings"].value),
            seeds=_read_seeds(controls["seeds"].value),
            max_tokens=number_in(controls["max_tokens"]),
            baseline=controls["baseline"].value,
            score=Named("score", self._score) if self._score else None,
            **self._shared_settings,
        )

    def _report(self, text: str, fraction: float | None) -> None:
        super()._report(text, fraction)
        runner, started = CURRENT_SWEEP.get(None), time.monotonic()
        if runner is None or started < self._next_redraw:
            return
        if not (blocks := growing_blocks(runner.result(say("sweep.running")))):
            return
        self.growing.value = to_html(blocks)
        reveal(self._result_box, False)
        # Drawing blocks the model, so it gets at most a tenth of the time.
        self._next_redraw = started + max(_REDRAW_SECONDS, 10 * (time.monotonic() - started))

    def _fill(self, *arguments: Any, **options: Any) -> None:
        try:
            super()._fill(*arguments, **options)
        finally:
            self.growing.value, self._next_redraw = "", 0.0
            reveal(self._result_box, True)

    def _show_answer(self) -> None:
        self.answer.value = ""
        if (index := self.controls["answer"].value) is not None:
            run = self.result.runs[index]
            self.answer.value = to_html([marked_text(run.generation.full_text, run.reading)])

    def _refreshed(self) -> None:
        reveal(self._details, not self.is_stale)
        if self._listed_sweep is not self.result:
            self._listed_sweep = sweep = self.result
            options = [(_run_name(sweep, run), index) for index, run in enumerate(sweep.runs)]
            self.controls["answer"].index = 0
            self.controls["answer"].options = [("…", None), *options]
            self.advice.value = to_html(blocks_of(sweep.recommend()))

"""The explorer of a sweep: its prompts, its settings as lines of text, and a Generate button."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import ipywidgets as w

from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.request import Request, user_turn
from mmlab.generate.advice import Recommendation
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.faults import FAULTS
from mmlab.generate.engines.settings import SAMPLING_NAMES, Settings, format_settings
from mmlab.generate.prompt_set import ONE_PROMPT
from mmlab.generate.runs import Run
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_plan import BASELINE, output_settings
from mmlab.generate.sweep_runner import CURRENT_SWEEP
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of
from mmlab.show.generation import describe_settings, marked_text
from mmlab.show.sweep import growing_blocks
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import button, choice, field, number_in, remark, reveal, row, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.page import Download
from mmlab.widgets.request_editor import RequestEditor
from mmlab.widgets.setting_lines import read_lines, read_seeds, write_line, write_seeds
from mmlab.widgets.spelling import literal
from mmlab.widgets.view import Tab

_HINT = "Settings, one per line. A list makes a grid: temperature=[0, 0.7]"
_REDRAW_SECONDS = 0.3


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
        self._picker = choice("prompt to edit", self._names, self._names[0], 260)
        self._name = field("its name", self._names[0], 240)
        self._remove_button = button("Remove this prompt", lambda: explorer.act(self._remove))
        add_button = button("Add a prompt", lambda: explorer.act(self._add))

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
        reveal(self._remove_button, len(self._names) > 1)

    def _open(self, index: int) -> None:
        self._index = index
        self.editor.load(self._requests[index])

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


class _Answers:
    """The tab with any answer in full, and the buttons that save the sweep."""

    def __init__(self, explorer: Explorer) -> None:
        self._explorer, self._listed = explorer, None
        self._text, self._download = w.HTML(), Download(explorer.page)
        self._picker = choice("answer to read", {"…": None}, None, 520)
        self._picker.observe(lambda _: self._show_answer(), "value")
        self._savers = {
            "csv": button("Save CSV", lambda: self._save("csv"), "A row for each run"),
            "json": button("Save JSON", lambda: self._save("json"), "For mmlab.open_sweep"),
        }
        explorer.controls |= {"answer": self._picker, **self._savers}
        controls = row(self._picker, *self._savers.values(), self._download.widget)
        self._widget = w.VBox([controls, self._text])

    def draw(self) -> Any:
        sweep = self._explorer.result
        if self._listed is not sweep:
            self._listed = sweep
            names = [(_run_name(sweep, run), index) for index, run in enumerate(sweep.runs)]
            self._picker.options = names or [("…", None)]
            self._picker.index = 0
            self._show_answer()
        return self._widget

    def _show_answer(self) -> None:
        self._text.value = ""
        if (index := self._picker.value) is not None:
            run = self._explorer.result.runs[index]
            self._text.value = to_html([marked_text(run.generation.full_text, run.reading)])

    def _save(self, ending: str) -> None:
        sweep = self._explorer.result
        data = sweep.to_csv() if ending == "csv" else sweep.to_json()
        self._download.start(f"mmlab-sweep.{ending}", data)

    def follow(self) -> None:
        """Withdraw a file of an earlier sweep. A stale sweep can still be saved, as it ran."""
        if self._listed is not self._explorer.result:
            self._download.withdraw()


class SweepExplorer(Explorer):
    def __init__(
        self,
        sweep: Sweep,
        engine: Engine | Mapping[str, Engine] | None = None,
        score: Callable[..., float] | None = None,
        plot: str | None = "auto",
    ) -> None:
        if engine is None:
            raise MmlabError(
                "Pass the engine to generate with: mmlab.explore(runs, engine=engine)."
            )
        if plot == "auto":
            plot = "errors" if sweep.expected else "heatmap" if sweep.prompts else "grid"
        super().__init__(sweep, plot)
        self._engine, self._score = engine, score
        prompts = {name: _without_settings(request) for name, request in sweep.requests.items()}
        self._prompt_set = _PromptSet(self, prompts)
        self.editor = self._prompt_set.editor
        self._expected = sweep.expected
        rows = _rows_of_first_engine(sweep)
        baseline = rows.get(BASELINE, Settings())
        self._shared_settings = output_settings(baseline.changed()) | baseline.resolution()
        self.growing, self._next_redraw = w.HTML(), 0.0
        self._recommended: tuple[Sweep, Recommendation] | None = None
        self._answers = _Answers(self)
        self.view.advise = self._advice
        self.view.extra_tabs["answers"] = Tab("Answers and files", self._answers.draw)
        self.view.extra_tabs["recommendation"] = Tab("Recommendation", self._draw_recommendation)
        settings = self._setting_controls(rows, sweep.seeds)
        self.view.show(sweep, self._call())
        self.lay_out(self._prompt_set.widget, settings)

    def _setting_controls(self, rows: dict[str, Settings], seeds: tuple[int, ...]) -> Any:
        max_tokens = max(settings.max_tokens for settings in rows.values())
        lines = [
            write_line(name, settings, max_tokens)
            for name, settings in rows.items()
            if name != BASELINE
        ]
        box = w.Textarea("\n".join(lines), rows=3, layout={"width": "auto", "margin": "0"})
        faults = {name: name for name in FAULTS}
        controls = {
            "seeds": field("seeds", write_seeds(seeds), 105),
            "max_tokens": field("max_tokens", max_tokens, 135),
            "baseline": tick("also run the model's defaults", BASELINE in rows),
            "fault": choice("inject a fault", {"none": None} | faults, None, 185),
        }
        reveal(controls["fault"], isinstance(self._engine, Engine))
        added = [self.add(name, control) for name, control in controls.items()]
        box.add_class("mmlab-lines")
        generate = self.slow("Generate", "Run each prompt and setting", self._call, self.view)
        hint = w.HTML(remark(_HINT)).add_class("mmlab-remark")
        left = w.VBox([hint, self.add("settings", box)], layout={"flex": "1 1 300px"})
        right = row(*added, generate)
        right.layout.flex, right.layout.margin = "0 1 470px", "0 0 0 10px"
        return row(left, right)

    def _recommendation(self, sweep: Sweep) -> Recommendation:
        if self._recommended is None or self._recommended[0] is not sweep:
            self._recommended = sweep, sweep.recommend()
        return self._recommended[1]

    def _advice(self, sweep: Sweep) -> list[b.Block]:
        advice = self._recommendation(sweep)
        values = advice.flags or (describe_settings(advice.values) if advice.values else "")
        return [b.Line("Recommendation", f"{advice.summary} {values}")]

    def _draw_recommendation(self) -> Any:
        return w.HTML(to_html(blocks_of(self._recommendation(self.result))))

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
            seeds=read_seeds(controls["seeds"].value),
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
        self.view.show_meanwhile(self.growing)
        self.growing.value = to_html(blocks)
        # Drawing blocks the model, so it gets at most a tenth of the time.
        self._next_redraw = started + max(_REDRAW_SECONDS, 10 * (time.monotonic() - started))

    def _fill(self, *arguments: Any, **options: Any) -> None:
        try:
            super()._fill(*arguments, **options)
        finally:
            self.growing.value, self._next_redraw = "", 0.0
            self.view.redraw()

    def _refreshed(self) -> None:
        self._answers.follow()
        engine = self._engine
        first = engine if isinstance(engine, Engine) else next(iter(engine.values()))
        self.editor.judge(first.deployment)

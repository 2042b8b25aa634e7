"""The explorer of a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as w

from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.memory import Memory
from mmlab.api.calculate import budget
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.gpus import GPUS, memory_sizes
from mmlab.core.media import Image
from mmlab.core.messages import counted
from mmlab.read.serve import read_deployment
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.widgets.call import Call, api, stated
from mmlab.widgets.controls import (
    as_text,
    button,
    choice,
    choose,
    field,
    number_in,
    reveal,
    row,
    text_in,
    tick,
)
from mmlab.widgets.drag import DragMap
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import Inputs
from mmlab.widgets.model_controls import ModelControls
from mmlab.widgets.pasted import pasted_case
from mmlab.widgets.photo_sizes import PhotoSizes

_COUNTS = ("max_num_batched_tokens", "max_model_len")


def _gpu_names() -> Iterator[str]:
    for gpu in GPUS:
        yield gpu.name
        if len(sizes := memory_sizes(gpu.name)) > 1:
            yield from (f"{gpu.name} {size}GB" for size in sizes)


def _flags_text(deployment: Deployment) -> str:
    """The variables and flags that have no control of their own."""
    own = (*_COUNTS, "mm_processor_kwargs")
    flags = {name: value for name, value in deployment.flags().items() if name not in own}
    variables = [f"{name}={value}" for name, value in deployment.variables().items()]
    return " ".join([*variables, deployment.spell(flags)]).strip()


def _read_flags(text: str) -> Deployment:
    variables, dashes, flags = f" {text}".partition(" -")
    if not all("=" in word for word in variables.split()):
        raise MmlabError(f"Write the other flags as in a command: --dtype float16, not {text!r}.")
    return read_deployment(f"{variables} vllm serve model{dashes}{flags}")


class BudgetExplorer(Explorer):
    def __init__(self, fit: Fit, plot: str = "map") -> None:
        super().__init__(fit)
        self._photos = PhotoSizes(self, fit.images, fit.focus)
        self._model = ModelControls(self, fit.deployment)
        inputs = Inputs(self, self._take)
        gpus = {"not given": None} | {name: name for name in _gpu_names()}
        settings = {
            "gpu": choice("GPU", gpus, None, 170),
            **{name: field(name, None, 135 + 7 * len(name), "default") for name in _COUNTS},
            "text_tokens": field("text tokens", sum(fit.gaps), 170),
            "flags": field("other flags", "", 400, "-tp 2, --quantization fp8, --dtype, ..."),
            "transformers": field("transformers", None, 190, "default"),
            "offline": tick("the LLM class, not the server", False),
        }
        settings_row = row(*(self.add(name, control) for name, control in settings.items()))
        self._set_server(fit.deployment)
        self._cures = {
            "take_size": button("Take that size", lambda: self.act(self._take_size)),
            "take_flags": button("Take that flag", lambda: self.act(self._take_flags)),
        }
        self.controls |= self._cures
        self._map: DragMap | None = None
        self._live = w.VBox()
        self.page.when_loaded(self._go_live)
        self._view = self.view(plot)
        self.quick(self._call, self._view)
        self.memory = self.view("memory", lead=0)
        self.quick(self._memory_call, self.memory)
        self.lay_out(
            inputs.widget,
            inputs.paste_row(),
            self._photos.widget,
            self._model.widget,
            settings_row,
            self.note,
            self._live,
            row(*self._cures.values()),
            self._view.widget,
            self.memory.widget,
        )

    def _go_live(self) -> None:
        self._map = DragMap(lambda size: self.act(lambda: self._photos.resize(size)))
        self.refresh()
        self._live.children = [self._map]

    def _set_server(self, deployment: Deployment) -> None:
        choose(self.controls["gpu"], deployment.gpu)
        for name in (*_COUNTS, "transformers"):
            self.controls[name].value = as_text(getattr(deployment, name))
        self.controls["flags"].value = _flags_text(deployment)
        self.controls["offline"].value = deployment.offline

    def deployment(self) -> Deployment:
        controls = self.controls
        own = Deployment(
            self._model.model.value,
            vllm=self._model.vllm.value,
            transformers=text_in(controls["transformers"]),
            gpu=controls["gpu"].value,
            offline=controls["offline"].value,
            max_num_batched_tokens=number_in(controls["max_num_batched_tokens"]),
            max_model_len=number_in(controls["max_model_len"]),
            mm_processor_kwargs=self._model.mm_processor_kwargs(),
        )
        others = _read_flags(controls["flags"].value)
        if twice := (stated(own).keys() & stated(others).keys()) - {"vllm"}:
            raise MmlabError(
                f"{min(twice)} is set in its own box and in the other flags. Clear one."
            )
        return own.over(others)

    def _call(self) -> Call:
        deployment, text = self.deployment(), number_in(self.controls["text_tokens"]) or 0
        images = self._photos.argument()
        return api("budget", images, deployment.model, **stated(deployment), text_tokens=text)

    def _memory_call(self) -> Call:
        deployment, text = self.deployment(), number_in(self.controls["text_tokens"]) or 0
        request = {"images": self._photos.argument(), "text_tokens": text}
        return api("memory", deployment.model, **stated(deployment), **request)

    def _refreshed(self) -> None:
        fit = None if self.is_stale else self.result
        reveal(self.memory.widget, fit and fit.deployment.gpu)
        if fit:
            self._photos.follow(fit.images)
        reveal(self._live, fit)
        if fit and self._map:
            self._map.show(fit, self._photos.chosen, self._photos.photo)
        sizes = fit and (fit.scaled_sizes or fit.nearest_sizes)
        reveal(self._cures["take_size"], sizes)
        reveal(self._cures["take_flags"], fit and fit.flags)
        if fit and sizes:
            self._cures["take_size"].description = "Resize to {}×{}".format(*sizes[fit.focus])
        if fit and fit.flags:
            self._cures["take_flags"].description = f"Set {fit.deployment.spell(fit.flags)}"

    def _take_size(self) -> None:
        for index, size in enumerate(self.result.scaled_sizes or self.result.nearest_sizes or ()):
            self._photos.resize(size, index)

    def _take_flags(self) -> None:
        deployment = self.deployment()
        cured = deployment.changed(**self.result.flags or {})
        self._model.adopt(cured)
        self._set_server(cured)

    def _take(self, photos: Sequence[Image], texts: Sequence[str]) -> str:
        if not texts:
            if self._photos.has_addresses:
                self._photos.fill(photos)
            else:
                self._photos.load(photos)
            names = ", ".join(f"{photo.name} ({photo})" for photo in photos)
            return f"Taken: {names}. The request has {counted(len(self._photos), 'image')}."
        case, notes = pasted_case(texts)
        machine = Deployment(
            self._model.model.value, self._model.vllm.value, gpu=self.controls["gpu"].value
        )
        deployment = case.deployment.over(machine)
        if case.request:
            said = self._take_request(replace(case, deployment=deployment), photos)
        else:
            said = self._take(photos, []) if photos else "The images stay."
        self._model.adopt(deployment)
        self._set_server(deployment)
        return (
            f"{said} Shown on {deployment.model}, vLLM {deployment.vllm}, GPU "
            f"{deployment.gpu or 'not given'}. Flags that the paste does not name are at their "
            f"defaults. {notes}"
        )

    def _take_request(self, case: Case, photos: Sequence[Image]) -> str:
        request = case.request
        assert request
        if not request.images and not photos:
            raise MmlabError("That request has no image. mmlab.diagnose checks one without.")
        text = sum(require_counts(simulate(case)).gaps)
        self.controls["text_tokens"].value = str(text)
        self._photos.load(request.images or [Image()])
        self._photos.fill(photos)
        images = counted(len(request.images), "image")
        said = f"The pasted request has {images} and {text} tokens of text."
        if left := [*request.options, *request.unjudged]:
            said += f" Not used here: {', '.join(left)}; mmlab.diagnose checks the whole request."
        return said


def _explore_deployment(deployment: Deployment, text_tokens: int, **options: Any) -> BudgetExplorer:
    fit = budget((1024, 1024), deployment.model, text_tokens=text_tokens, **stated(deployment))
    return BudgetExplorer(fit, **options)


def explore_map(sizes: BudgetMap, **options: Any) -> BudgetExplorer:
    return _explore_deployment(sizes.deployment, sizes.text_tokens, **options)


def explore_memory(memory: Memory, **options: Any) -> BudgetExplorer:
    return _explore_deployment(memory.deployment, 100, **options)

"""The controls that describe a server. Together they hold all of a deployment."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmlab.core.deployment import CONTENT_FORMATS, Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.gpus import GPUS, memory_sizes
from mmlab.core.releases import NEWEST, RELEASES
from mmlab.models.registry import all_families, find_model
from mmlab.read.pasted import read_deployment
from mmlab.widgets.controls import (
    More,
    choice,
    choose,
    field,
    number_in,
    object_in,
    set_value,
    text_in,
    tick,
)
from mmlab.widgets.explorer import Explorer

_GPU_COUNT = "tensor_parallel_size"  # one of a Deployment's other flags
_DEFAULTS = vars(Deployment("")) | {_GPU_COUNT: None}


class _Setting(NamedTuple):
    make: Callable[[], Any]
    read: Callable[[Any], Any] = lambda control: control.value


def _gpu_choice() -> Any:
    names: dict[str, str | None] = {"not given": None}
    for gpu in GPUS:
        names[gpu.name] = gpu.name
        if len(sizes := memory_sizes(gpu.name)) > 1:
            names |= {f"{gpu.name} {size}GB": f"{gpu.name} {size}GB" for size in sizes}
    return choice("GPU", names, None, 145)


def _count(name: str) -> _Setting:
    return _Setting(lambda: field(name, None, 75 + 7 * len(name), "default"), number_in)


def _json(name: str, example: str) -> _Setting:
    return _Setting(lambda: field(name, None, 330, example), object_in)


# A control for each of these fields of a Deployment. Every other flag goes into "other flags".
_SETTINGS = {
    "content_format": _Setting(lambda: choice("content format", CONTENT_FORMATS, "auto", 185)),
    "interleave_mm_strings": _Setting(lambda: tick("interleave_mm_strings", False)),
    "mm_processor_kwargs": _json("mm_processor_kwargs", '{"max_patches": 9}'),
    "media_io_kwargs": _json("media_io_kwargs", '{"video": {"fps": 1}}'),
    "gpu": _Setting(_gpu_choice),
    _GPU_COUNT: _Setting(lambda: field("GPUs (-tp)", None, 110, "1"), number_in),
    "max_num_batched_tokens": _count("max_num_batched_tokens"),
    "max_model_len": _count("max_model_len"),
    "transformers": _Setting(lambda: field("transformers", None, 190, "default"), text_in),
    "offline": _Setting(lambda: tick("offline inference (the LLM class)", False)),
}


def release_choice(vllm: str | None) -> Any:
    names = [release.name for release in reversed(RELEASES)]
    return choice("vLLM", names, vllm or NEWEST.name, 120)


def _values(deployment: Deployment) -> dict[str, Any]:
    return vars(deployment) | {_GPU_COUNT: deployment.other_flags.get(_GPU_COUNT)}


def _other_flags(deployment: Deployment) -> str:
    """Return the variables and flags that have no control of their own, as they are typed."""
    rest = deployment.changed(model="MODEL", **dict.fromkeys(_SETTINGS))
    variables, _, flags = rest.command().partition("vllm serve MODEL")
    return f"{variables}{flags.strip()}".strip()


class ServerControls:
    """Shows the controls that are named in `shown`, and any other that comes with a value.

    The rest are behind "More settings".
    """

    def __init__(self, explorer: Explorer, deployment: Deployment, *shown: str) -> None:
        self._explorer, self._shown = explorer, set(shown)
        models = [name for family in all_families() for name in family.examples()]
        self.model = explorer.controls["model"] = choice("model", models, deployment.model, 275)
        self._own_model = field("another model", "", 280, "a model id or a folder")
        explorer.controls["own_model"] = self._own_model
        self.vllm = explorer.add("vllm", release_choice(deployment.vllm))
        controls = {name: setting.make() for name, setting in _SETTINGS.items()}
        controls["flags"] = field("other flags", "", 330, "--quantization fp8 --dtype ...")
        self._controls = {name: explorer.add(name, control) for name, control in controls.items()}
        # The processor settings that the model's family offers, each with its default.
        self._knobs: dict[str, tuple[Any, Any]] = {}
        self._more = More()
        self._before: Sequence[Any] = ()
        self._rare: Sequence[Any] = ()
        explorer.controls["more"] = self._more.toggle
        self.load(deployment)
        # One family's processor settings mean nothing to another.
        self.model.observe(lambda _: explorer.act(lambda: self._load_kwargs({})), "value")
        self._own_model.observe(lambda _: explorer.act(self._use_own_model), "value")

    def row(self, before: Sequence[Any] = (), rare: Sequence[Any] = ()) -> Any:
        """Return the controls, with an explorer's own before them and behind "More settings"."""
        self._before, self._rare = before, rare
        self._arrange()
        return self._more.widget

    def show(self, name: str) -> None:
        """Bring a control out from behind "More settings"."""
        if name not in self._shown:
            self._shown.add(name)
            self._arrange()

    def _arrange(self) -> None:
        shown = [control for name, control in self._controls.items() if name in self._shown]
        hidden = [control for control in self._controls.values() if control not in shown]
        knobs = [control for control, _ in self._knobs.values()]
        self._more.hold(
            [*self._before, self.model, self.vllm, *shown, *knobs],
            [self._own_model, *hidden, *self._rare],
        )

    def _use_own_model(self) -> None:
        if name := text_in(self._own_model):
            choose(self.model, name)
            self._own_model.value = ""

    def _set(self, name: str, value: Any) -> None:
        set_value(self._controls[name], value)
        if value != _DEFAULTS.get(name, ""):
            self._shown.add(name)

    def load(self, deployment: Deployment) -> None:
        choose(self.model, deployment.model)
        choose(self.vllm, deployment.vllm or NEWEST.name)
        for name in _SETTINGS.keys() - {"mm_processor_kwargs"}:
            self._set(name, _values(deployment)[name])
        self._set("flags", _other_flags(deployment))
        self._load_kwargs(deployment.mm_processor_kwargs)

    def _load_kwargs(self, kwargs: dict[str, Any]) -> None:
        for name, (control, _) in self._knobs.items():
            del self._explorer.controls[name]
            control.close()
        self._knobs, others, defaults = {}, dict(kwargs), {}
        with suppress(MmlabError):  # the view says what is wrong with the model
            family = find_model(self.model.value).family
            defaults = {name: family.settings()[name] for name in family.knobs}
        for name, default in defaults.items():
            value = others.pop(name) if type(others.get(name)) is type(default) else default
            if isinstance(default, bool):
                control = tick(name, value)
            else:
                control = field(name, value, 75 + 7 * len(name))
            self._knobs[name] = (self._explorer.add(name, control), default)
        self._set("mm_processor_kwargs", others)
        self._arrange()

    def complete(self, pasted: Deployment) -> Deployment:
        """Return a pasted deployment with this model, release and GPU where it names none."""
        gpu = self._controls["gpu"].value
        return pasted.with_defaults_from(Deployment(self.model.value, self.vllm.value, gpu=gpu))

    def describe(self) -> str:
        return (
            f"It is shown on {self.model.value}, vLLM {self.vllm.value}, GPU "
            f"{self._controls['gpu'].value or 'not given'}. Flags that the paste does not name "
            "are at vLLM's defaults."
        )

    def _settings(self) -> dict[str, Any]:
        """Return the values of the controls that are not at their defaults."""
        values = {name: setting.read(self._controls[name]) for name, setting in _SETTINGS.items()}
        for name, (control, default) in self._knobs.items():
            value = control.value if isinstance(default, bool) else number_in(control)
            if value not in (None, default):
                values["mm_processor_kwargs"][name] = value
        return {name: value for name, value in values.items() if value != _DEFAULTS[name]}

    def _command(self) -> str | None:
        """Return a serve command with the other flags exactly as they were typed."""
        text = text_in(self._controls["flags"])
        if text is None:
            return None
        variables, dash, flags = f" {text}".partition(" -")
        if variables.strip() and "=" not in variables.split()[0]:
            raise MmlabError(f"Write other flags as in a command (--dtype float16), not {text!r}.")
        return f"{variables} {Deployment(self.model.value).command()}{dash}{flags}".strip()

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that give an API function this server, but for its model."""
        settings, command = self._settings(), self._command()
        in_command = _values(read_deployment(command)) if command else _DEFAULTS
        for name in settings:
            if in_command[name] != _DEFAULTS[name]:
                raise MmlabError(f"{name} is set in its own box and in the other flags. Clear one.")
        return {"vllm": self.vllm.value, **settings, "serve": command}

    def deployment(self) -> Deployment:
        command = self._command()
        typed = read_deployment(command) if command else Deployment("")
        chosen = Deployment(self.model.value, self.vllm.value).changed(**self._settings())
        return chosen.with_defaults_from(typed)

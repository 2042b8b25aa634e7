"""Makes an engine from a model's name."""

from mmlab.core.progress import quiet
from mmlab.generate.engines.local import loading
from mmlab.generate.engines.local.engine import LocalEngine


def open_model(
    name: str,
    device: str = "auto",
    dtype: str = "auto",
    quantization: str | None = "auto",
    progress: bool = True,
    stand_in_note: str = "",
) -> LocalEngine:
    hardware, config = loading.find_hardware(device), loading.read_config(name)
    plan = loading.make_plan(loading.model_size(name, config), hardware, dtype, quantization)
    if progress:
        print(plan, flush=True)
    model, processor = loading.load_weights(plan, config, progress and not quiet())
    return LocalEngine(model, processor, plan, stand_in_note)

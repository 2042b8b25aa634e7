"""Makes an engine from a model's name, from an adapter, or from objects in the kernel."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from mmlab.core.errors import MmlabError, clip, require
from mmlab.core.messages import say
from mmlab.core.progress import quiet
from mmlab.generate.engines.base import with_notes
from mmlab.generate.engines.local import loading
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.models import files
from mmlab.models.family import overflows_in_float16

_ADAPTER_CONFIG = "adapter_config.json"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def _adapter_folder(name: str, revision: str | None) -> Path | None:
    """Return the folder that holds the adapter's config, if the name is that of a PEFT adapter."""
    with loading.explain_errors(name), files.no_progress_bars():
        options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
        if cached_file(name, "config.json", **options) and not Path(name, _ADAPTER_CONFIG).exists():
            return None
        path = cached_file(name, _ADAPTER_CONFIG, **options)
    return Path(path).parent if path else None


def _without_wrappers(model: Any) -> Any:
    """Return the model inside torch.compile and PEFT. An adapter's layers are part of it."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise MmlabError(
                "This adapter learns a prompt, which neither mmlab nor vLLM applies. Use a LoRA "
                "adapter, or the base model."
            )
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise MmlabError(
            f"A {type(model).__name__} is not a model that generates text. Give a hub id, a "
            "folder, or a model from AutoModelForImageTextToText or AutoModelForCausalLM."
        )
    return model


def _checked(processor: Any) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise MmlabError(
            f"{clip(processor)} is not a processor. Give one from AutoProcessor, or for a text "
            "model its tokenizer."
        )
    return processor


def _naming_adapter(engine: LocalEngine) -> LocalEngine:
    """Return the engine with its adapter named among the versions, which all figures show."""
    if getattr(engine.model, "peft_config", None):
        versions = (*engine.basis.versions, say("loading.adapter"))
        engine.basis = replace(engine.basis, versions=versions)
    return engine


def open_model(
    name: str,
    processor: Any = None,
    *,
    device: Any = "auto",
    dtype: str = "auto",
    quantization: str | None = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    stand_in_note: str = "",
) -> LocalEngine:
    """Load a model, or an adapter and its base model, from the hub or a folder."""
    hardware = loading.find_hardware(device)
    base, base_revision = name, revision
    if adapter := _adapter_folder(name, revision):
        require("peft", "transformers")
        settings = files.read_json(adapter, _ADAPTER_CONFIG)
        base, base_revision = (
            settings.get("base_model_name_or_path") or "",
            settings.get("revision"),
        )
        if not base:
            raise MmlabError(
                f"The adapter {name} does not name its base model. Load both with PEFT, and pass "
                "the model and its processor to mmlab.load."
            )
    config = loading.read_config(base, base_revision, trust_remote_code)
    size = loading.model_size(base, config, trust_remote_code)
    plan = loading.make_plan(size, hardware, dtype, quantization)
    if plan.quantization and not size.stored_quantization:
        require("bitsandbytes", "transformers")
    if progress:
        print(plan, flush=True)

    options = {"revision": base_revision, "trust_remote_code": trust_remote_code}
    if processor is None:
        # A trainer saves the processor beside the adapter, and its template may differ.
        own_files = _PROCESSOR_FILES if hasattr(config, "vision_config") else ("tokenizer.json",)
        if adapter and any((adapter / file).is_file() for file in own_files):
            own_options = {"trust_remote_code": trust_remote_code}
            processor = loading.load_processor(str(adapter), config, **own_options)
        else:
            processor = loading.load_processor(base, config, **options)
    _checked(processor)
    model = loading.load_weights(plan, config, progress and not quiet(), **options)
    if adapter:
        with loading.explain_errors(name):
            peft_model = require("peft", "transformers").PeftModel
            model = _without_wrappers(peft_model.from_pretrained(model, name, revision=revision))
    engine = LocalEngine(model, processor, plan, stand_in_note)
    if revision:
        engine.basis = with_notes(engine.basis, say("loading.revision", revision=revision))
    return _naming_adapter(engine)


def adopt_model(model: Any, processor: Any) -> LocalEngine:
    """Return an engine that runs the caller's own model, where and as it is."""
    model = _without_wrappers(model)
    if processor is None:
        raise MmlabError(
            "Pass the model's processor too, or for a text model its tokenizer: "
            "mmlab.load(model, processor)."
        )
    dtype = str(model.dtype).removeprefix("torch.")
    quantization = None
    if getattr(model, "is_quantized", False):
        quantization = "4bit" if getattr(model, "is_loaded_in_4bit", False) else "quantized"
    overflows = dtype == "float16" and overflows_in_float16(model.config.model_type)
    plan = loading.Plan(
        model=model.name_or_path or type(model).__name__,
        hardware=loading.find_hardware(model.device),
        dtype=dtype,
        quantization=quantization,
        needed_bytes=0,
        warnings=(say("engines.float16-forced"),) if overflows else (),
    )
    return _naming_adapter(LocalEngine(model, _checked(processor), plan))

"""Loads a model with transformers, after choosing its device, dtype and quantization.

The plan needs only the model's config, so a model that cannot fit is never downloaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import huggingface_hub
import psutil
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.models.family import overflows_in_float16
from mmlab.models.weights import DTYPE_BYTES, QUANTISED_BYTES, Weights, add_up, model_tensors

GB = 10**9
_BYTES_PER_WEIGHT = {f"{bits}bit": size for bits, size in QUANTISED_BYTES.items()}
_QUANTIZED_ROLES = ("kv", "linear")  # bitsandbytes skips transformers' stacked experts
_NOT_QUANTIZED = ("lm_head", "vision_tower", "vision_model", "multi_modal_projector", "visual")
_GPU_GIGABYTES = {"an L4 (24 GB)": 22, "an A100 (40 GB)": 40, "an A100 or H100 (80 GB)": 80}
_TOKENS_URL = "https://huggingface.co/settings/tokens"
_LOG_IN = "Run `hf auth login`, or on Colab add the token as the secret HF_TOKEN."


@dataclass(frozen=True)
class Hardware:
    device: str  # as torch names it; "cuda" alone means all GPUs
    name: str
    free_bytes: int
    has_bfloat16: bool


@dataclass(frozen=True)
class ModelSize:
    """What a model's config says about the memory and the precision that it needs."""

    name: str
    weights: Weights
    float16_overflows: bool
    stored_quantization: str | None = None  # "4bit" or "8bit", for a quantized checkpoint

    def bytes_needed(self, dtype: str, quantization: str | None) -> int:
        """Return the size of the weights, plus room for activations and a short KV cache."""
        quantized = _BYTES_PER_WEIGHT.get(quantization or "")
        weights = self.weights.bytes(dtype, quantized, roles=_QUANTIZED_ROLES)
        return weights + min(int(1.5 * GB), weights // 5 + GB // 10)


@dataclass(frozen=True)
class Plan:
    """Where and in what precision a model is loaded."""

    model: str
    hardware: Hardware
    dtype: str
    quantization: str | None
    needed_bytes: int
    warnings: tuple[str, ...] = ()
    checks_logits: bool = False  # mmlab chose float16, so an overflow is an error and no finding

    def __str__(self) -> str:
        precision = self.dtype
        if self.quantization:
            precision = f"{self.quantization} weights, {self.dtype} compute"
        memory = f"{self.needed_bytes / GB:.1f} GB of {self.hardware.free_bytes / GB:.1f} GB free"
        plan = f"{self.model} on {self.hardware.name}: {precision}; needs {memory}."
        return " ".join((plan, *self.warnings))


def _free_gpu_bytes(gpu: int) -> int:
    """Return the free memory, counting torch's unused reserve and any limit on this process."""
    free, total = torch.cuda.mem_get_info(gpu)
    limit = torch.cuda.get_per_process_memory_fraction(gpu) * total
    usable = min(free + torch.cuda.memory_reserved(gpu), limit)
    return int(usable - torch.cuda.memory_allocated(gpu))


def _cuda_hardware(device: torch.device) -> Hardware:
    if not torch.cuda.is_available():
        raise MmlabError(
            "torch sees no GPU. On Colab, choose one under Runtime > Change runtime type."
        )
    count = torch.cuda.device_count()
    gpus = range(count) if device.index is None else [device.index]
    if gpus[0] >= count:
        raise MmlabError(f"There is no {device}: the last GPU that torch sees is cuda:{count - 1}.")
    name = torch.cuda.get_device_name(gpus[0])
    if len(gpus) > 1:
        name = f"{len(gpus)} × {name}"
    # is_bf16_supported() is true on a T4 too, which only emulates bfloat16.
    has_bfloat16 = torch.cuda.get_device_capability(gpus[0]) >= (8, 0)
    return Hardware(str(device), name, sum(map(_free_gpu_bytes, gpus)), has_bfloat16)


def find_hardware(device: Any = "auto") -> Hardware:
    """Describe a torch device. "auto" is the GPUs if there are any, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
        if device.type == "cuda":
            return _cuda_hardware(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # it varies by backend
        raise MmlabError(
            f'torch cannot use the device {clip(device)}. Choose "auto", "cpu" or one such as '
            '"cuda:1".'
        ) from error
    # Other accelerators, such as Apple's, are taken to share the main memory.
    name = "the CPU" if device.type == "cpu" else str(device)
    return Hardware(str(device), name, psutil.virtual_memory().available, True)


def _usable_dtypes(model: ModelSize, hardware: Hardware) -> list[str]:
    if hardware.device.startswith("cpu"):
        return ["float32", "bfloat16"]
    if hardware.has_bfloat16:
        return ["bfloat16"]
    return ["float32"] if model.float16_overflows else ["float32", "float16"]


def _smallest_gpu(needed: int) -> str:
    fitting = (name for name, size in _GPU_GIGABYTES.items() if needed <= size * GB)
    return f"{next(fitting, 'several GPUs')} with {needed / GB:.1f} GB"


def make_plan(model: ModelSize, hardware: Hardware, dtype: str, quantization: str | None) -> Plan:
    """Return the most precise plan that fits. Only a value of "auto" is chosen here."""
    dtype = {"half": "float16", "float": "float32"}.get(dtype, dtype)
    if dtype not in ("auto", *DTYPE_BYTES):
        raise MmlabError(f"dtype must be auto, bfloat16, float32 or float16, not {clip(dtype)}.")
    if quantization not in ("auto", None, *_BYTES_PER_WEIGHT):
        raise MmlabError(
            f'quantization must be "auto", "4bit", "8bit" or None, not {clip(quantization)}.'
        )
    if quantization == "8bit" and model.float16_overflows and dtype != "float16":
        raise MmlabError(
            '8-bit computes in float16, in which this model overflows. Use quantization="4bit".'
        )
    dtypes = _usable_dtypes(model, hardware) if dtype == "auto" else [dtype]
    quantizations = [None, "4bit"] if quantization == "auto" else [quantization]
    if model.stored_quantization:
        quantizations = [model.stored_quantization]
    sizes = []
    for quantization, choice in product(quantizations, dtypes):
        sizes.append(model.bytes_needed(choice, quantization))
        if sizes[-1] > hardware.free_bytes:
            continue
        plan = Plan(model.name, hardware, choice, quantization, sizes[-1])
        if choice == "float16" and dtype == "auto":
            return replace(plan, warnings=(say("engines.float16-checked"),), checks_logits=True)
        if choice == "float16" and model.float16_overflows:
            return replace(plan, warnings=(say("engines.float16-forced"),))
        return plan
    raise MmlabError(
        f"{model.name} does not fit {hardware.name}: it needs at least {min(sizes) / GB:.1f} GB, "
        f"and {hardware.free_bytes / GB:.1f} GB are free. It would fit "
        f"{_smallest_gpu(model.bytes_needed('bfloat16', '4bit'))} in 4-bit, or "
        f"{_smallest_gpu(model.bytes_needed('bfloat16', None))} in bfloat16. Close other engines, "
        "or choose a smaller model."
    )


def _why_hub_refused(name: str, error: BaseException | None) -> str | None:
    """Return the hub's reason and the fix. transformers raises its own error from the hub's."""
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__ or error.__context__
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    is_gated = any(isinstance(cause, GatedRepoError) for cause in causes)
    is_missing = any(isinstance(cause, RepositoryNotFoundError) for cause in causes)
    is_bad_token = any("invalid credentials" in str(cause).lower() for cause in causes)
    if 401 in statuses and (huggingface_hub.get_token() or is_bad_token):
        return f"The hub does not accept your token. Create a new one at {_TOKENS_URL} {_LOG_IN}"
    if is_gated:
        return (
            f"{name} is gated. 1. Accept its terms: https://huggingface.co/{name} "
            f"2. Create a read token at {_TOKENS_URL} 3. {_LOG_IN}"
        )
    if 403 in statuses:
        return (
            f"Your token has no access to {name}. If it is a fine-grained token, allow it to read "
            f"public gated repositories at {_TOKENS_URL}"
        )
    if is_missing:
        return f"The hub has no public model {name}. Check the name, or log in: {_LOG_IN}"
    return None


@contextmanager
def explain_errors(name: str) -> Iterator[None]:
    """Turn the errors of the hub, transformers and torch into a cause and a fix."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise MmlabError(say("engines.out-of-memory", model=name)) from error
    except (OSError, ValueError, ImportError) as error:
        reason = " ".join(str(error).split())[:500]
        message = say("engines.cannot-load", model=name, reason=reason)
        raise MmlabError(_why_hub_refused(name, error) or message) from error


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    logging = transformers.utils.logging
    were_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            logging.enable_progress_bar()


def _lacks_chunk_size(config: Any) -> bool:
    """Return whether this is Guard 4, which has no chunks, though transformers needs a size."""
    is_llama4 = config.model_type.startswith("llama4")
    return bool(is_llama4 and config.get_text_config().attention_chunk_size is None)


@contextmanager
def ready_for_inference(model: Any) -> Iterator[None]:
    """Switch off dropout and complete the config for the block, and then restore both."""
    training = [module for module in model.modules() if module.training]
    config, needs_chunk = model.config.get_text_config(), _lacks_chunk_size(model.config)
    try:
        for module in training:
            module.training = False
        if needs_chunk:
            config.attention_chunk_size = config.max_position_embeddings
        yield
    finally:
        for module in training:
            module.training = True
        if needs_chunk:
            config.attention_chunk_size = None


def read_config(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    with explain_errors(name), _no_progress_bars():
        config = transformers.AutoConfig.from_pretrained(name, **options)
    if _lacks_chunk_size(config):  # one chunk is equivalent
        text_config = config.get_text_config()
        text_config.attention_chunk_size = text_config.max_position_embeddings
    return config


def _auto_classes(config: Any) -> tuple[Any, Any]:
    """Return the classes that load the model and its processor, or its tokenizer for text alone."""
    remote_classes = getattr(config, "auto_map", None) or {}
    is_stock = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_stock or "AutoModelForImageTextToText" in remote_classes:
        return transformers.AutoModelForImageTextToText, transformers.AutoProcessor
    if remote_classes:  # AutoProcessor gives the tokenizer where there is no processor
        return transformers.AutoModelForCausalLM, transformers.AutoProcessor
    return transformers.AutoModelForCausalLM, transformers.AutoTokenizer


def model_size(name: str, config: Any, trust_remote_code: bool = False) -> ModelSize:
    model_class, _ = _auto_classes(config)
    with explain_errors(name), torch.device("meta"):
        model = model_class.from_config(config, trust_remote_code=trust_remote_code)
    stored = getattr(config, "quantization_config", None) or {}
    is_4bit = stored.get("load_in_4bit") or stored.get("bits") == 4
    return ModelSize(
        name=name,
        weights=add_up(model_tensors(model)),
        float16_overflows=overflows_in_float16(config.model_type) is not None,
        stored_quantization=("4bit" if is_4bit else "8bit") if stored else None,
    )


def load_processor(name: str, config: Any, **hub_options: Any) -> Any:
    with explain_errors(name), _no_progress_bars():
        return _auto_classes(config)[1].from_pretrained(name, **hub_options)


def load_weights(plan: Plan, config: Any, progress_bars: bool, **hub_options: Any) -> Any:
    """Return the model, loaded as the plan says."""
    dtype, device = getattr(torch, plan.dtype), plan.hardware.device
    options = {"dtype": dtype, "device_map": "auto" if device == "cuda" else device, **hub_options}
    if plan.quantization and not getattr(config, "quantization_config", None):
        skipped = [*_NOT_QUANTIZED, *(f"model.{name}" for name in _NOT_QUANTIZED)]
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            **{f"load_in_{plan.quantization}": True},
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*skipped, "language_model.lm_head"],
        )
    model_class, _ = _auto_classes(config)
    with explain_errors(plan.model), nullcontext() if progress_bars else _no_progress_bars():
        return model_class.from_pretrained(plan.model, config=config, **options).eval()

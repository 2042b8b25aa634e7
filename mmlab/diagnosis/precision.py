"""float16 for a model that was trained in bfloat16. Gemma 3's case is a rule of start-up."""

import re
from collections.abc import Iterator

from mmlab.core.finding import Finding, finding
from mmlab.models.hints import hint_for
from mmlab.simulate.simulation import Simulation

_GEMMA4_SOURCE = "https://github.com/vllm-project/vllm/issues/40290"
# Published in float16, as AWQ and GPTQ checkpoints of any model mostly are.
_FLOAT16_NAME = re.compile(r"(?i)llava|awq|gptq|fp16")


def _trained_in_bfloat16(seen: Simulation) -> bool:
    model = seen.server.model
    if not model.folder and _FLOAT16_NAME.search(model.known_as):
        return False
    configs = (model.config, model.text_config)
    stored = [
        config[key] for config in configs for key in ("torch_dtype", "dtype") if config.get(key)
    ]
    return "bfloat16" in stored if stored else hint_for(model.known_as) is not None


def float16(seen: Simulation) -> Iterator[Finding]:
    server, request = seen.server, seen.case.request
    if seen.startup.dtype != "float16" or seen.startup.fails or server.family.float16_overflows:
        return
    who = "The dtype is float16"
    if server.deployment.asked_dtype == "auto":
        who = f"vLLM {server.release.name} chooses float16 by itself"
    sends_media = request is None or request.media
    if server.family.key == "gemma4" and sends_media and seen.limits.max_images:
        yield finding(
            "float16-overflow",
            f"{who}, in which Gemma 4 overflows on images and writes only <pad>.",
            evidence="That is reported for 31B and 12B. Text alone goes through.",
            source=_GEMMA4_SOURCE,
        )
    elif _trained_in_bfloat16(seen):
        yield finding(
            "float16-overflow",
            f"{who}, and the model was trained in bfloat16, whose range is far larger. Many "
            "models survive that. One that overflows writes empty text or endless '!'.",
            "warning",
        )

"""What may be behind a failure that says nothing itself: a line, the release, image or GPU."""

import re
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from mmlab.core import known_errors as known
from mmlab.core.case import Case
from mmlab.core.gpus import find_gpu
from mmlab.diagnosis.guesses import Guess

_SMALLEST_SIDE = 28  # one merged patch of Qwen's and GLM's encoders
_EARLIER_LINES = {
    r"Using Transformers (modeling )?backend|falling back to Transformers implementation": Guess(
        "This release has no code of its own for the model, and fell back on transformers'.",
        "model-unsupported",
    ),
    r"Computed max_num_seqs .{1,80} less than 1|too short to hold the multi-modal": Guess(
        "vLLM warned that the largest media that its flags allow do not fit the context.",
        "context-overflow",
        "Lower --limit-mm-per-prompt (video to 0), make each image cheaper (max_pixels, fewer "
        "tiles), or raise --max-model-len.",
    ),
}
# By a pattern for the model's name. Which releases have each is recorded in the catalogue.
_ARCHITECTURES = {
    r"llama.?3\.2.*vision": "MllamaForConditionalGeneration",
    r"florence.?2": "Florence2ForConditionalGeneration",
    r"kimi.?vl": "KimiVLForConditionalGeneration",
    r"kimi.?k2\.5": "KimiK25ForConditionalGeneration",
    r"gemma.?3n": "Gemma3nForConditionalGeneration",
    r"glm.?4\.1v": "Glm4vForConditionalGeneration",
    r"glm.?4\.5v": "Glm4vMoeForConditionalGeneration",
    r"glm.?ocr": "GlmOcrForConditionalGeneration",
    r"dots.?ocr": "DotsOCRForCausalLM",
    r"deepseek.?ocr": "DeepseekOCRForCausalLM",
    r"paddleocr.?vl": "PaddleOCRVLForConditionalGeneration",
    r"hunyuan.?ocr": "HunYuanVLForConditionalGeneration",
    r"lighton.?ocr": "LightOnOCRForConditionalGeneration",
    r"intern.?s1": "InternS1ForConditionalGeneration",
    r"internvl.*-hf": "InternVLForConditionalGeneration",
    r"ernie.*vl": "Ernie4_5_VLMoeForConditionalGeneration",
    r"ovis.?2\.5": "Ovis2_5",
    r"molmo.?2\b": "Molmo2ForConditionalGeneration",
    r"minicpm.?v.?4[._]6": "MiniCPMV4_6ForConditionalGeneration",
}


def _release(case: Case) -> Version | None:
    try:
        return Version(case.deployment.vllm or "")
    except InvalidVersion:
        return None


def _ends_before_its_engine(lines: str) -> bool:
    return "non-default args" in lines and not re.search("LLM engine|Resolved architecture", lines)


def _lacking_release(case: Case, release: Version, lines: str) -> Iterator[Guess]:
    model = case.deployment.model
    name = next((a for words, a in _ARCHITECTURES.items() if re.search(words, model, re.I)), None)
    if name is None:
        return
    surveyed, having = known.releases()["surveyed"], known.releases()["architectures"][name]
    earlier = surveyed[: surveyed.index(having[0])]
    later = surveyed[surveyed.index(having[-1]) + 1 :]
    if earlier and release <= Version(earlier[-1]):
        fix = f"Upgrade vLLM: {having[0]} has it."
        yield Guess(f"vLLM {release} itself has no {name}.", "model-unsupported", fix)
    elif earlier and release < Version(having[0]) and _ends_before_its_engine(lines):
        reason = f"vLLM {earlier[-1]} has no {name}, and {release} stops before it loads the model."
        yield Guess(reason, "model-unsupported", f"Upgrade vLLM: {having[0]} has it.")
    elif later and release >= Version(later[0]):
        fix = f"Install an older vLLM: {having[-1]} has it."
        yield Guess(f"vLLM {release} no longer has {name}.", "model-unsupported", fix)


def by_image(case: Case) -> Iterator[Guess]:
    for image in case.request.images if case.request else ():
        if image.known and min(image.width, image.height) < _SMALLEST_SIDE:
            reason = f"The image is {image}, and many processors refuse a side that short."
            yield Guess(reason, "image-size-rejected")


def by_age(case: Case) -> Iterator[Guess]:
    release = _release(case)
    if release and release < Version(oldest := known.releases()["surveyed"][0]):
        reason = f"vLLM {release} is older than {oldest}, and lacks many models and bug fixes."
        yield Guess(reason, "version-mismatch", "Upgrade vLLM, in a fresh environment.")


def by_gpu(case: Case) -> Iterator[Guess]:
    gpu, release = find_gpu(case.deployment.gpu or ""), _release(case)
    if gpu and gpu.capability >= (10, 0) and release and release < Version("0.12.0"):
        yield Guess(
            f"The {gpu.name} is a Blackwell card, for which releases of that day lack kernels.",
            "kernel-unsupported",
            "Upgrade vLLM to a build for CUDA 12.8 or later. From 0.11.1, "
            "--mm-encoder-attn-backend TORCH_SDPA spares the vision encoder those kernels.",
        )
    elif gpu and not gpu.has_bfloat16:
        yield Guess(
            f"The {gpu.name} is older than Ampere, and many of vLLM's kernels do not run on it.",
            "kernel-unsupported",
            "Try another attention backend and --enforce-eager, another release of vLLM, or a GPU "
            "from Ampere on.",
        )


def by_release_and_log(case: Case) -> Iterator[Guess]:
    release, lines = _release(case), "\n".join(case.log.lines)
    if release:
        yield from _lacking_release(case, release, lines)
    yield from (guess for words, guess in _EARLIER_LINES.items() if re.search(words, lines))

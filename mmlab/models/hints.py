"""What advice needs to know of a model that is only a name: its marker, and how to spend less."""

import re
from typing import NamedTuple


class Hint(NamedTuple):
    name_pattern: str
    marker: str  # what stands for an image in a raw prompt
    setting: str = ""  # the mm_processor_kwargs that make an image cheaper
    pad: str = ""  # the token that each embedding takes the place of, where a prompt can hold it


_PIXELS = '{"max_pixels": 1003520}'
# The markers are those of each model's get_placeholder_str in vLLM.
_HINTS = (
    Hint(r"qwen.?2\.5.?omni", "<|vision_bos|><|IMAGE|><|vision_eos|>", _PIXELS, "<|IMAGE|>"),
    Hint(
        r"qwen.?[23].*(vl|omni)|qwen.?3[._][5-9]|qvq|olmocr|ui.?tars|mimo.?vl|nanonets|mineru2",
        "<|vision_start|><|image_pad|><|vision_end|>",
        _PIXELS,
        "<|image_pad|>",
    ),
    Hint(r"paligemma", ""),  # vLLM puts its image before the text, with no marker
    Hint(r"gemma.?3n", "<image_soft_token>"),
    Hint(r"gemma.?3|medgemma", "<start_of_image>", "", "<image_soft_token>"),
    Hint(r"gemma.?4", "<|image|>", '{"max_soft_tokens": 140}'),
    Hint(r"llama.?(guard.?)?4", "<|image|>", '{"max_patches": 4}', "<|patch|>"),
    Hint(r"llama.?(3\.2|guard.?3).*vision|mllama", "<|image|>"),
    Hint(
        r"glm.?4[._]\dv|glm4_1v|glm.?ocr",
        "<|begin_of_image|><|image|><|end_of_image|>",
        "",
        "<|image|>",
    ),
    Hint(r"dots.?ocr", "<|img|><|imgpad|><|endofimg|>", _PIXELS, "<|imgpad|>"),
    Hint(r"internvl", "<image>", '{"max_dynamic_patch": 4}', "<IMG_CONTEXT>"),
    Hint(r"minicpm.?[vo]", "(<image>./</image>)", '{"max_slice_nums": 4}'),
    Hint(r"phi.?3.*vision|phi3v", "<|image_1|>", '{"num_crops": 4}'),
    Hint(r"phi.?4.?m", "<|image_1|>", '{"dynamic_hd": 16}'),
    Hint(r"kimi.?vl", "<|media_start|>image<|media_content|><|media_pad|><|media_end|>"),
    Hint(r"paddleocr.?vl", "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>", _PIXELS),
    Hint(r"ernie.*vl", "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>", _PIXELS),
    Hint(r"smolvlm|idefics.?3", "<image>", '{"do_image_splitting": false}'),
    Hint(r"pixtral|mistral.?(small.?)?3", "[IMG]"),
    Hint(r"llava|deepseek.?(vl|ocr)|ovis", "<image>"),
)


def hint_for(*names: str) -> Hint | None:
    """By the first name that tells: the model's, or else the files of a traceback."""
    matches = (h for name in names for h in _HINTS if re.search(h.name_pattern, name, re.I))
    return next(matches, None)


def cheaper_images(hint: Hint | None) -> str:
    if hint is None:
        return (
            "Send fewer or smaller images or frames, or make each cheaper with "
            "--mm-processor-kwargs (max_pixels for Qwen, fewer tiles for others)."
        )
    if not hint.setting:
        return "Send fewer or smaller images or frames."
    return (
        "Send fewer images or frames (a lower fps or num_frames), or make each cheaper, as with "
        f"--mm-processor-kwargs '{hint.setting}'."
    )

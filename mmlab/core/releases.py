"""Every vLLM release from 0.8.0, each with the rules that changed in it.

The rules were read from the released wheels; the comment on each field of `Release` names the
place. Each change is pinned by a real run in data/matrix.json.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from mmlab.core.errors import MmlabError, NotCovered, clip

Measure = Literal["length", "embeddings"]
_MEDIA_BYTES = 715_827_880


@dataclass(frozen=True, eq=False)
class Release:
    name: str
    date: str
    # multimodal/profiling.py, later multimodal/encoder_budget.py
    profiler_counts: Measure = "length"
    # v1/core/sched/scheduler.py, _try_schedule_encoder_inputs
    scheduler_charges: Measure = "length"
    waits_for_whole_item: bool = False  # with disable_chunked_mm_input, even at the item's start
    # v1/engine/input_processor.py: the reply to an item over the budget; None admits it
    over_budget_error: str | None = None
    # engine/arg_utils.py
    v0: Literal["runs", "refused", "ignored"] = "runs"  # what VLLM_USE_V1=0 does
    default_seqs: Literal["1024", "by GPU", "within batch"] = "1024"
    v0_below_ampere: bool = True
    v0_for_float32: bool = True
    large_batch_by: Literal["name", "memory", "memory except A100"] = "name"
    chunking_is_optional: bool = False
    has_160_gib_tier: bool = False
    raises_default_batch: bool = False  # to the declared largest item of a bidirectional model
    caps_default_batch: bool = False  # at max_num_seqs × max_model_len
    has_performance_mode: bool = False  # "throughput" doubles the default batch and sequences
    gb10_is_small: bool = False
    has_interleave_flag: bool = False
    has_encoder_cache_flag: bool = False
    # config.py, get_limit_per_prompt
    default_image_limit: int = 1
    # entrypoints/chat_utils.py: in the string format, an image without text gets a newline too
    newline_after_lone_image: bool = True
    # models/llava.py: the string format writes <image>, even for Pixtral, whose marker is [IMG]
    llava_string_is_fixed: bool = False
    # renderers/hf.py: for a template that does not know the role
    developer_is_system: bool = False
    # renderers/params.py: max_tokens is cut to what the prompt leaves, where it was refused
    clamps_max_tokens: bool = False
    # sampling_params.py, _verify_args
    max_temperature: float = math.inf
    max_repetition_penalty: float = 2
    takes_top_k_zero: bool = False
    # entrypoints/openai/chat_completion/protocol.py, check_tool_usage
    refuses_empty_tools: bool = False
    auto_needs_tools: bool = True  # "tool_choice": "auto"
    # multimodal/processing.py
    not_found_error: str = "vllm.not-found-inconsistent"
    no_marker_error: str | None = None  # None: the same as not_found_error
    no_marker_is_client_error: bool = False
    # config.py, _get_and_verify_dtype
    auto_dtype: Literal["stored", "text config", "fallback", "first valid"] = "stored"
    refuses_float16: tuple[str, ...] = ()  # model types
    # models/gemma3.py: what becomes of the local layers without sliding_window_pattern
    without_window_pattern: Literal["crashes", "loses", "keeps"] = "crashes"
    # multimodal/image.py
    applies_exif_rotation: bool = False
    # entrypoints/generate/base/protocol.py: a request's mm_processor_kwargs need a flag
    has_trust_kwargs_flag: bool = False
    # models/gemma3_mm.py
    gemma3_runs_on_v1: bool = False
    gemma3_merges_newlines: bool = False
    gemma3_range_trim: int = 0  # newline tokens that the placeholder range leaves out at each end
    gemma3_is_bidirectional: bool = False
    gemma3_profiled_side: int = 50  # 50 px is too small to be cropped
    # models/gemma4_mm.py
    gemma4_caps_slivers: bool = False  # at max_soft_tokens, as the processor does
    gemma4_is_bidirectional: bool = False
    gemma4_profiles_its_setting: bool = False  # else always 280 soft tokens
    # models/mllama4.py: a request's max_patches sets its placeholder, and not only its pixels
    llama4_places_request_tiles: bool = False
    # models/qwen2_vl.py and qwen3_vl.py
    qwen_profiles_its_setting: bool = True  # else the model's own max_pixels, whatever the flag
    qwen_profiles_a_square: bool = True  # which wastes the last part-row of cells
    qwen_video_leaves_room_for_image: bool = True
    qwen_video_frame_pairs: int = 8
    qwen_video_fills_context: bool = False
    qwen3_video_has_margin: bool = True  # for its time stamps
    qwen3_video_follows_processor: bool = False  # in its max_pixels, and in what it replaces
    qwen3_profiles_video_by: Literal["file", "size", "max_pixels"] = "file"
    # multimodal/video.py: what chooses a video's frames. Each keeps the ways before it.
    video_loader: Literal["fixed", "num_frames", "fps", "by model"] = "fixed"
    reads_request_media_kwargs: bool = False
    # multimodal/media/base.py and processing/context.py, in bytes a request; 0 is no limit
    max_decode_bytes: int = 0
    max_preprocessing_bytes: int = 0
    # The transformers of the release's day, where it matters to a formula.
    transformers: str = "4.50"
    families: tuple[str, ...] = ("gemma3", "qwen2")  # those whose formulas hold for it

    @property
    def has_media_io_flag(self) -> bool:
        return self.video_loader != "fixed"

    @cached_property
    def version(self) -> Version:
        return Version(self.name)


# A release, its date, and the rules that changed in it.
_ROWS: list[tuple[str, str, dict[str, Any]]] = [
    ("0.8.0", "2025-03-18", {}),
    (
        "0.8.1",
        "2025-03-19",
        {"gemma3_runs_on_v1": True, "gemma3_merges_newlines": True, "gemma3_range_trim": 1},
    ),
    ("0.8.2", "2025-03-25", {}),
    ("0.8.3", "2025-04-06", {"transformers": "4.51", "families": ("llama4", "pixtral", "smolvlm")}),
    (
        "0.8.4",
        "2025-04-15",
        {
            "default_seqs": "by GPU",
            "profiler_counts": "embeddings",
            "default_image_limit": 999,
            "gemma3_range_trim": 0,
            "max_repetition_penalty": math.inf,
        },
    ),
    ("0.8.5", "2025-04-28", {"auto_dtype": "text config", "large_batch_by": "memory"}),
    ("0.8.5.post1", "2025-05-02", {}),
    (
        "0.9.0",
        "2025-05-28",
        {
            "without_window_pattern": "loses",
            "auto_dtype": "fallback",
            "large_batch_by": "memory except A100",
            "not_found_error": "vllm.not-found-forgot",
            "takes_top_k_zero": True,
        },
    ),
    ("0.9.0.1", "2025-05-30", {}),
    (
        "0.9.1",
        "2025-06-10",
        {"auto_dtype": "first valid", "refuses_float16": ("gemma2", "gemma3", "glm4")},
    ),
    (
        "0.9.2",
        "2025-07-08",
        {
            "llava_string_is_fixed": True,
            "v0_for_float32": False,
            "transformers": "4.53",
            "video_loader": "num_frames",
        },
    ),
    ("0.10.0", "2025-07-25", {"without_window_pattern": "crashes", "has_interleave_flag": True}),
    (
        "0.10.1",
        "2025-08-19",
        {
            "without_window_pattern": "keeps",
            "default_seqs": "within batch",
            "profiler_counts": "length",
        },
    ),
    ("0.10.1.1", "2025-08-20", {}),
    (
        "0.10.2",
        "2025-09-13",
        {
            "refuses_float16": ("gemma3_text",),
            "no_marker_error": "vllm.no-marker",
            "v0_below_ampere": False,
            "qwen_video_leaves_room_for_image": False,
        },
    ),
    (
        "0.11.0",
        "2025-10-04",
        {"v0": "refused", "qwen_video_frame_pairs": 7, "families": ("qwen3",)},
    ),
    (
        "0.11.1",
        "2025-11-19",
        {
            "v0": "ignored",
            "video_loader": "fps",
            "transformers": "4.57",
            "chunking_is_optional": True,
            "caps_default_batch": True,
            "not_found_error": "vllm.not-found-call",
        },
    ),
    ("0.11.2", "2025-11-20", {}),
    ("0.12.0", "2025-12-03", {}),
    (
        "0.13.0",
        "2025-12-19",
        {
            "profiler_counts": "embeddings",
            "scheduler_charges": "embeddings",
            "gemma3_is_bidirectional": True,
            "gemma3_profiled_side": 896,
            "qwen_profiles_a_square": False,
            "qwen3_video_has_margin": False,
        },
    ),
    ("0.14.0", "2026-01-20", {}),
    ("0.14.1", "2026-01-24", {}),
    ("0.15.0", "2026-01-29", {}),
    ("0.15.1", "2026-02-05", {}),
    (
        "0.16.0",
        "2026-02-26",
        {
            "over_budget_error": "vllm.over-budget-length",
            "newline_after_lone_image": False,
            "qwen_profiles_its_setting": False,
        },
    ),
    (
        "0.17.0",
        "2026-03-07",
        {
            "has_performance_mode": True,
            "qwen_profiles_its_setting": True,
            "qwen3_profiles_video_by": "size",
            "families": ("qwen35",),
        },
    ),
    ("0.17.1", "2026-03-11", {}),
    ("0.18.0", "2026-03-20", {"reads_request_media_kwargs": True}),
    ("0.18.1", "2026-03-31", {}),
    ("0.19.0", "2026-04-03", {"families": ("gemma4",)}),
    ("0.19.1", "2026-04-18", {}),
    (
        "0.20.0",
        "2026-04-27",
        {
            "over_budget_error": "vllm.over-budget-embeddings",
            "gemma4_is_bidirectional": True,
            "refuses_empty_tools": True,
            "transformers": "5.7",
        },
    ),
    ("0.20.1", "2026-05-03", {}),
    ("0.20.2", "2026-05-10", {}),
    (
        "0.21.0",
        "2026-05-15",
        {"gemma4_caps_slivers": True, "gemma4_profiles_its_setting": True},
    ),
    ("0.22.0", "2026-05-29", {"raises_default_batch": True}),
    ("0.22.1", "2026-06-05", {}),
    ("0.23.0", "2026-06-13", {"developer_is_system": True}),
    (
        "0.24.0",
        "2026-06-30",
        {"applies_exif_rotation": True, "video_loader": "by model", "max_temperature": 2},
    ),
    ("0.25.0", "2026-07-11", {}),
    ("0.25.1", "2026-07-14", {}),
    ("0.26.0", "2026-07-25", {"qwen3_video_follows_processor": True, "transformers": "5.14"}),
    ("0.27.0", "2026-08-10", {"transformers": "5.15"}),
    ("0.27.1", "2026-08-11", {}),
    ("0.28.0", "2026-08-26", {"has_160_gib_tier": True}),
    ("0.29.0", "2026-09-09", {"not_found_error": "vllm.not-found-apply"}),
    ("0.30.0", "2026-09-22", {}),
    ("0.31.0", "2026-10-05", {"has_trust_kwargs_flag": True}),
    ("0.32.0", "2026-10-18", {"clamps_max_tokens": True, "qwen3_profiles_video_by": "max_pixels"}),
    (
        "0.33.0",
        "2026-11-02",
        {"waits_for_whole_item": True, "gb10_is_small": True, "max_decode_bytes": _MEDIA_BYTES},
    ),
    ("0.34.0", "2026-11-16", {"refuses_empty_tools": False}),
    (
        "0.35.0",
        "2026-12-08",
        {
            "no_marker_is_client_error": True,
            "has_encoder_cache_flag": True,
            "llama4_places_request_tiles": True,
            "qwen_video_fills_context": True,
            "max_preprocessing_bytes": _MEDIA_BYTES,
            "auto_needs_tools": False,
            "transformers": "5.25",
        },
    ),
]


def _accumulate() -> tuple[Release, ...]:
    releases = [Release("", "")]
    for name, date, changes in _ROWS:
        last = releases[-1]
        # A row adds to a list, and replaces any other value.
        added = {k: getattr(last, k) + v for k, v in changes.items() if isinstance(v, tuple)}
        releases.append(replace(last, name=name, date=date, **changes | added))
    return tuple(releases[1:])


RELEASES = _accumulate()
NEWEST = RELEASES[-1]
RULE_CHANGES = {name: tuple(changes) for name, _, changes in _ROWS if changes}


def first_with(rule: str) -> str:
    return next(release.name for release in RELEASES if getattr(release, rule))


def parse_version(text: str, package: str) -> Version:
    bare = re.sub(rf"(?i)^{package}[\s:=-]*(?:version[\s:]*)?", "", text.strip())
    try:
        return Version(bare.split("+")[0].split(" ")[0])
    except (InvalidVersion, ValueError) as error:
        raise MmlabError(
            f"{clip(text)} is not a {package} version. Write it as `pip show {package}` prints it."
        ) from error


@lru_cache
def find_release(text: str | None) -> tuple[Release, tuple[str, ...]]:
    """The release whose rules apply, and what was assumed to choose it."""
    if not text:
        return NEWEST, (f"No vLLM release was given: {NEWEST.name}, the newest known, is assumed.",)
    if text.lower() in ("latest", "newest"):
        return NEWEST, ()
    version = parse_version(text, "vllm")
    if version.pre and version.dev is None:
        version = Version(version.base_version)
    if version < RELEASES[0].version:
        raise NotCovered(f"mmlab covers vLLM from {RELEASES[0].name}; {text} is older.")
    release = next(each for each in reversed(RELEASES) if each.version <= version)
    if version > NEWEST.version:
        return release, (
            f"vLLM {text} is newer than any release that mmlab knows, and is treated as "
            f"{NEWEST.name}. mmlab.verify runs the real one.",
        )
    if version != release.version:
        return release, (
            f"vLLM {text} is not a release. It is treated as {release.name}, the last before it, "
            "though it may hold changes from the next.",
        )
    return release, ()


def installable(text: str | None) -> tuple[str, str | None]:
    """The version to install for `text`, and its date where the table has it."""
    release, _ = find_release(text)
    asked = parse_version(text, "vllm") if text and text[-1:].isdigit() else release.version
    if asked > NEWEST.version and not asked.is_prerelease:
        return str(asked), None
    return release.name, release.date

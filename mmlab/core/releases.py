"""The rules of each vLLM and transformers release, and the one way to read a version.

facts/releases.toml says in which release each rule changed. The comment on a rule names the place
in vLLM from which it was read.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from packaging.version import Version

from mmlab.core.errors import MmlabError, NotCovered, clip
from mmlab.core.facts import read_facts
from mmlab.core.messages import Text, say

Measure = Literal["length", "embeddings"]
_TABLE = read_facts("releases.toml")
_LATEST = ("latest", "newest")


@dataclass(frozen=True)
class MemoryRules:
    """How a release counts GPU memory. tests/data/kv-cache-runs.json pins the KV cache's rules."""

    # v1/core/kv_cache_utils.py, later kv_cache_planning.py
    start_checks: Literal["whole layers", "layers", "first group", "groups"] = "whole layers"
    frees_windows: bool = False  # the hybrid manager: a local layer keeps only its window
    frees_chunks: bool = False  # Llama 4's local attention
    checks_chunks: bool = False  # the start counts on their being freed, even if they are not
    pads_up_to: float = 1  # kinds of layers whose numbers differ by less make one group each
    reserves_null_block: bool = False
    # config/vllm.py, max_in_flight_tokens: a window also holds the tokens of the steps under way
    counts_steps_in_flight: bool = False
    caches_states: bool = False  # prefix caching is on by default for linear attention too
    cached_states: int = 2  # how many states a request then holds in each layer
    # config/cache.py
    block_size: int = 16
    utilization: float = 0.9
    has_extensible_cache: bool = False  # sized after the warm-up, so the utilization is then 1
    # v1/worker/gpu_worker.py and gpu_model_runner.py
    counts_graphs: bool = False
    fills_encoder_cache: bool = False  # the profiler pads its item to the whole encoder budget
    sorts_logits: bool = True  # for top-p, where FlashInfer is not installed
    drops_unused_encoder: bool = False
    # model_executor/layers/quantization
    has_bitsandbytes: bool = True
    streams_fp8: bool = False  # before, all weights were first loaded unquantized


@dataclass(frozen=True, eq=False)
class Release:
    """A vLLM release with its rules. The defaults are those of the first release."""

    name: str
    date: str
    # multimodal/profiling.py, later multimodal/encoder_budget.py
    profiler_counts: Measure = "length"
    # The width and height in --limit-mm-per-prompt also shrink the item that sizes the budget.
    profiles_asked_size: bool = False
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
    gb10_is_small: bool = False
    # config.py, get_limit_per_prompt
    default_image_limit: int = 1
    refuses_unused_media_flags: bool = True  # those given to a model that takes only text
    # entrypoints/chat_utils.py: in the string format, an image without text gets a newline too
    newline_after_lone_image: bool = True
    # models/llava.py: the string format writes <image>, even for Pixtral, whose marker is [IMG]
    llava_string_is_fixed: bool = False
    # renderers/hf.py: for a template that does not know the role
    developer_is_system: bool = False
    # renderers/params.py: max_tokens is cut to what the prompt leaves, where it was refused
    clamps_max_tokens: bool = False
    # A max_tokens over max_model_len is rejected before the chat template runs.
    checks_max_tokens_first: bool = False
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
    installs_video_decoder: bool = False  # else a real run cannot take a video
    reads_request_media_kwargs: bool = False
    # multimodal/media/base.py and processing/context.py, in bytes a request; 0 is no limit
    max_decode_bytes: int = 0
    max_preprocessing_bytes: int = 0
    # models/qwen3_vl.py: a frame's time stamp comes from the sampling rate, not from its index
    qwen3_times_frames_by_sampling_rate: bool = True
    # renderers/hf.py, _detect_content_format
    format_trusts_content_name: bool = False  # any loop over a variable called `content` counts
    format_follows_macros: bool = False
    format_follows_namespaces: bool = False
    # tokenizers/registry.py: consolidated weights in a repository choose Mistral's own tokenizer
    prefers_mistral_format: bool = False
    # models/vision.py: the attention backend that was chosen also applies to the vision encoder
    encoder_follows_backend: bool = True
    # sampling_params.py and entrypoints/openai/protocol.py
    has_repetition_detection: bool = False
    returns_token_ids: bool = False
    # models/deepseek_ocr.py: a logits processor for any model, which bans n-grams in a window
    has_ngram_processor: bool = False
    # The wheel's own torch has kernels for compute capability 10 and above.
    runs_on_blackwell: bool = False
    # Versions of transformers that differ from what the wheel requires. 0.9.x registers "aimv2"
    # a second time, and releases to 0.11.2 read the tokenizer's all_special_tokens_extended.
    breaks_with_transformers: str = ">=5"
    also_runs_with_transformers: str = ""  # as the matrix's real runs show
    # The day as of which its dependencies are installed, if that is not its date. The transformers
    # with which some releases serve Gemma 3 came out a few days after them.
    dependencies_date: str = ""
    # The transformers of the release's day, where it matters to a formula.
    transformers: str = "4.50"
    families: tuple[str, ...] = ("gemma3", "qwen2")  # those whose formulas hold for it
    memory: MemoryRules = MemoryRules()

    @cached_property
    def version(self) -> Version:
        return Version(self.name)


@dataclass(frozen=True)
class TransformersRules:
    """What differs between releases of transformers."""

    is_known: bool = True
    families: tuple[str, ...] = ("qwen2", "pixtral", "smolvlm")  # whose configs it can read
    has_sliding_window_pattern: bool = True  # in Gemma 3's config class
    qwen_small_side_error: str = "upstream.side-too-small-or"  # "" where it takes such an image
    qwen_video_takes_max_pixels: bool = True
    qwen3_video_pads_odd_frames: bool = False
    qwen3_video_scales_small_sides: bool = False
    qwen3_video_keeps_wrapper: bool = False


Rules = TypeVar("Rules", bound=Release | MemoryRules | TransformersRules)


def _changed(rules: Rules, changes: dict[str, Any]) -> Rules:
    """Return the rules after a row of the table. A list adds to the earlier one."""
    values = dict(changes)
    for name, value in changes.items():
        if isinstance(value, list):
            values[name] = (*getattr(rules, name), *value)
    return replace(rules, **values) if values else rules


def _pinned_rules(row: dict[str, Any]) -> dict[str, Any]:
    """Return the rules of a row that real runs check. Those under `read` were only read."""
    return {name: value for name, value in row.items() if name not in ("date", "read", "memory")}


def _all_releases() -> tuple[Release, ...]:
    releases, release = [], Release("", "")
    for name, row in _TABLE["vllm"].items():
        memory = _changed(release.memory, row.get("memory", {}))
        heading = {"name": name, "date": row["date"], "memory": memory}
        release = _changed(release, heading | _pinned_rules(row) | row.get("read", {}))
        releases.append(release)
    return tuple(releases)


RELEASES = _all_releases()
NEWEST = RELEASES[-1]
# By release, the rules whose change the matrix has to pin with a real run.
RULE_CHANGES = {
    name: tuple(rules) for name, row in _TABLE["vllm"].items() if (rules := _pinned_rules(row))
}


def first_with(rule: str) -> str:
    """Return the name of the first release in which a rule is on."""
    return next(release.name for release in RELEASES if getattr(release, rule))


@lru_cache
def transformers_rules(version: Version) -> TransformersRules:
    """Return the rules of a transformers version. A pre-release counts as its release."""
    rules = TransformersRules()
    for name, changes in _TABLE["transformers"].items():
        if Version(name) <= Version(version.base_version):
            rules = _changed(rules, changes)
    return rules


@lru_cache
def parse_version(text: str, package: str) -> Version:
    """Return the version in a text such as "0.9.2", "v0.9.2+cu128" or "vLLM 0.9.2"."""
    bare = re.sub(rf"(?i)^{package}[\s:=-]*(?:version[\s:]*)?", "", text.strip())
    try:
        return Version(bare.split("+")[0].split(" ")[0])
    except ValueError as error:
        raise MmlabError(
            f"{clip(text)} is not a {package} version. Write it as `pip show {package}` prints it."
        ) from error


def vllm_version(text: str | None) -> Version:
    """Return the version that a text names. A release candidate counts as its release."""
    if not text or text.lower() in _LATEST:
        return NEWEST.version
    version = parse_version(text, "vllm")
    return Version(version.base_version) if version.pre and version.dev is None else version


@lru_cache
def is_recorded(text: str | None) -> bool:
    """Return whether the text names a release in the table, so that nothing is assumed of it."""
    return bool(text) and any(vllm_version(text) == release.version for release in RELEASES)


@lru_cache
def find_release(text: str | None) -> tuple[Release, tuple[Text, ...]]:
    """Return the release whose rules apply, and what was assumed to choose it."""
    if not text:
        return NEWEST, (say("release.assumed", release=NEWEST.name),)
    version = vllm_version(text)
    if version < RELEASES[0].version:
        raise NotCovered(say("release.too-old", first=RELEASES[0].name, version=text))
    release = next(release for release in reversed(RELEASES) if release.version <= version)
    if version == release.version:
        return release, ()
    return release, (say("release.treated-as", version=text, release=release.name),)


def installable(text: str | None) -> tuple[str, str | None]:
    """Return the version to install for `text`, and the date of its dependencies if it is known."""
    release, _ = find_release(text)
    version = parse_version(text, "vllm") if text and text[-1:].isdigit() else release.version
    if version > NEWEST.version and not version.is_prerelease:
        return str(version), None
    return release.name, max(release.date, release.dependencies_date)

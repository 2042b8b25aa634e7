"""Plans a sweep: its seeds, its grid of settings, and each prompt's rows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmlab.core import limits
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError
from mmlab.core.request import Request
from mmlab.generate.engines.base import Engine, require_engine
from mmlab.generate.engines.body import body_settings
from mmlab.generate.engines.settings import RESOLUTION_SETTINGS, Settings, format_settings
from mmlab.generate.prompt_set import ONE_PROMPT

BASELINE = "model defaults"
DEFAULT_SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "cool": {"temperature": 0.3},
    "warm, top_k": {"temperature": 0.7, "top_k": 40},
    "hot, min_p": {"temperature": 1.0, "min_p": 0.05},
    "repetition": {"temperature": 0, "repetition_penalty": 1.2},
    "presence": {"temperature": 0, "presence_penalty": 1.0},
    "frequency": {"temperature": 0, "frequency_penalty": 0.5},
    # What the replies to vLLM issue 20341 suggest.
    "thread's advice": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
}
# For these, a list is one value.
_LIST_SETTINGS = ("stop", "stop_token_ids", "dry_sequence_breakers", "no_repeat_ngram_whitelist")
_OUTPUT_SETTINGS = (
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("logprobs", "top_logprobs"),
)

Values = Mapping[str, Any]  # settings as the user wrote them
Plan = dict[str, dict[str, Settings]]  # by prompt, and then by names that all prompts share


def check_size(rows: int, prompts: int = 1) -> None:
    if not 0 < rows <= limits.SWEEP_ROWS or rows * prompts > limits.SWEEP_RUNS:
        raise MmlabError(
            f"A sweep has from 1 to {limits.SWEEP_ROWS:,} runs per prompt (settings × seeds), and "
            f"up to {limits.SWEEP_RUNS:,} in all."
        )


def read_engines(engines: Any) -> dict[str, Engine]:
    """Return the engines by name. A single engine has the name ""."""
    if isinstance(engines, (list, tuple)):
        engines = {f"engine {number}": engine for number, engine in enumerate(engines, 1)}
    named = dict(engines) if engines and isinstance(engines, Mapping) else {"": engines}
    return {str(name): require_engine(engine) for name, engine in named.items()}


def engine_row(engine: str, setting: str) -> str:
    return ", ".join(filter(None, (engine, setting)))


def read_seeds(seeds: int | Sequence[int]) -> tuple[int, ...]:
    numbers = seeds if isinstance(seeds, Sequence) else range(whole_number(seeds, "seeds"))
    check_size(len(numbers))
    return tuple(dict.fromkeys(Settings(seed=seed).seed for seed in numbers))


def split_axes(values: Values) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Return the settings that have a list of values to try, and those that have one value."""
    axes, constants = {}, {}
    for name, value in values.items():
        if hasattr(value, "tolist"):  # a NumPy array
            value = value.tolist()
        is_axis = isinstance(value, (list, tuple, range))
        if is_axis and name in _LIST_SETTINGS:
            is_axis = any(isinstance(item, (list, tuple)) for item in value)
        if is_axis:
            axes[name] = list(value)
        else:
            constants[name] = value
    return axes, constants


def expand_grid(
    settings: Mapping[str, Values] | None, axes: Mapping[str, list[Any]]
) -> dict[str, dict[str, Any]]:
    """Return each named setting with each combination of the axes' values, by name."""
    if settings is None:
        settings = {"": {}} if axes else DEFAULT_SETTINGS
    if not isinstance(settings, Mapping) or not all(
        isinstance(values, Mapping) for values in settings.values()
    ):
        raise MmlabError('Name each setting, as in {"greedy": {"temperature": 0}}.')
    for name in axes:
        if any(name in values for values in settings.values()):
            raise MmlabError(f"{name} is both in a named setting and in a list. Give it once.")
    check_size(len(settings) * math.prod(map(len, axes.values())))
    grid = {}
    for name, values in settings.items():
        for combination in itertools.product(*axes.values()):
            point = dict(zip(axes, combination, strict=True))
            full_name = ", ".join(filter(None, (str(name), format_settings(point))))
            grid[full_name] = {**values, **point}
    return grid


def resolution_grid(**values: Any) -> list[Settings]:
    """Return each combination of the resolution settings that have a list of values."""
    axes, constants = split_axes(values)
    return [Settings.of(constants | point) for point in expand_grid({"": {}}, axes).values()]


def output_settings(values: Values) -> dict[str, Any]:
    """Return the settings that say where an answer ends and what is recorded of it."""
    return {name: value for name, value in values.items() if name in _OUTPUT_SETTINGS}


def plan_settings(
    engine: Engine,
    prompts: dict[str, Request],
    settings: Mapping[str, Values] | None,
    shared: Values,
    baseline: bool | None,
) -> Plan:
    """Return each prompt's named settings. Their values win over `shared`, then over the body's."""
    axes, constants = split_axes(shared)
    grid = expand_grid(settings, axes)
    if "seed" in constants or any("seed" in values for values in grid.values()):
        raise MmlabError("A sweep sets each run's seed. Pass seeds=[...] instead.")
    if baseline is None:
        baseline = bool(axes) or list(prompts) != [ONE_PROMPT]
    resolution = {name: constants[name] for name in RESOLUTION_SETTINGS if name in constants}

    def rows_for(base: dict[str, Any]) -> dict[str, Settings]:
        rows = {name: Settings.of(base | values) for name, values in grid.items()}
        if not baseline or BASELINE in rows:
            return rows
        longest = {"max_tokens": max(row.max_tokens for row in rows.values())}
        defaults = engine.with_defaults(output_settings(base) | longest)
        return {BASELINE: replace(defaults, **resolution)} | rows

    plan, planned = {}, {}
    for prompt, request in prompts.items():
        base = body_settings(request) | constants
        if repr(base) not in planned:  # most prompts of a dataset have the same
            planned[repr(base)] = rows_for(base)
        plan[prompt] = planned[repr(base)]
    return plan

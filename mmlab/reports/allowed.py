"""The allow-list: what a report publishes of each field of each class.

A number, a truth value and a `Literal` need no entry. Any other field without one is left out, and
so is a kind of result without one. A row of numbers needs an entry, since ids spell text.
"""

import dataclasses
import types
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from mmlab.core.finding import Finding
from mmlab.diagnosis.guesses import quotes_unknown_error

Rule = Literal[
    "plain",  # as it is: numbers, and classes whose own fields have rules
    "own",  # mmlab's sentences and codes, without any word that came from the user
    "free",  # a prompt or an answer: scanned, and shown before saving
    "label",  # the user's name for a thing: scanned, and shown unless mmlab has the same words
    "error",  # another program's words: as a label, and without the names of files
    "tokens",  # text in pieces, which goes where the whole text holds a secret
    "model",  # a hub id; a folder or a served name gives way to one
    "version",
    "gpu",
    "flags",  # harmless flags with their values, and others by name alone
    "options",  # the same for the keys of a request's body
    "settings",  # a JSON object's numbers, and those of its strings that mmlab has too
    "variables",  # known environment variables that are set to a number
    "collect_env",
    "evidence",  # as "own", with a known error rebuilt from its numbers in place of the log's line
    "frames",  # those of vLLM and the libraries under it, without their source
    "pixels",  # only with keep_images
    "private",  # never, and cut out of any text that repeats it
    "dropped",  # never, since another field has what may be published of it
]


def _rules(**fields_by_rule: str) -> dict[str, Rule]:
    pairs: Any = fields_by_rule.items()
    return {name: rule for rule, names in pairs for name in names.split()}


# By module and class. The names of the results among them are part of the stored format.
FIELDS = {
    "core.behaviour.Behaviour": _rules(own="dtype unchecked", error="error", plain="ids"),
    "core.behaviour.Limits": _rules(own="largest_modality profiler_counts scheduler_charges"),
    "core.media.AudioCost": _rules(own="error", private="name"),
    "core.media.VideoCost": _rules(own="error", private="name"),
    "core.media.Clip": _rules(private="name url path data"),
    "core.deployment.Deployment": _rules(
        model="model",
        version="vllm transformers",
        gpu="gpu",
        own="content_format performance_mode dtype",
        settings="mm_processor_kwargs limit_mm_per_prompt media_io_kwargs",
        flags="other_flags",
        private="typed_flags environment",
    ),
    "core.finding.Finding": _rules(
        own="code message fix how source error", evidence="evidence", dropped="log_line"
    ),
    "core.finding.Change": _rules(dropped="text flags"),
    "core.log.Frame": _rules(plain="path function code"),
    "core.log.Raised": _rules(own="type message", frames="frames"),
    "core.media.Image": _rules(private="name url path", pixels="data"),
    "core.media.ImageCost": _rules(own="error", private="name"),
    "core.case.Understood": _rules(
        own="parts assumed unread unknown_flags",
        variables="environment",
        collect_env="collect_env",
        private="flags served_names",
        dropped="traceback",
    ),
    "core.request.Message": _rules(label="role", free="extra"),
    "core.request.Part": _rules(free="text"),
    "core.request.Request": _rules(
        free="prompt",
        tokens="prompt_token_ids",
        model="model",
        options="options",
        dropped="unknown_keys",
    ),
    "core.result.CaseResult": {},
    "core.result.Basis": _rules(model="model", version="versions", own="assumptions"),
    "core.trace.Trace": _rules(
        own="fix tokenizer content_format cause workaround",
        error="error",
        label="prompt",
        tokens="pieces",
        plain="prompt_ids ids reference_ids search_ids merged bookkeeping_ids weights expansions "
        "clip_embedding_ids",
    ),
    "analysis.bisect.Bisection": {},
    "analysis.budget_map.BudgetMap": _rules(
        own="unit causes start_failure", plain="widths heights tiles embeddings lengths faults"
    ),
    "analysis.budget_map.NamedSize": _rules(own="name cause"),
    "analysis.charts.Charts": _rules(own="unit causes", plain="planes"),
    "analysis.charts.Series": _rules(own="name", plain="x embeddings lengths"),
    "analysis.cost.Comparison": {},
    "analysis.cost.Curve": _rules(own="model", plain="widths lengths"),
    "analysis.cost.Costs": {},
    "analysis.diagnose.Diagnosis": _rules(
        own="sharpen symptom", model="public_model", collect_env="environment"
    ),
    "analysis.budget.Fit": _rules(
        own="release video_cures",
        plain="gaps nearest_sizes scaled_sizes",
        settings="flags request_kwargs request_media_kwargs",
    ),
    "analysis.budget.ReleaseFit": _rules(own="release cause"),
    "analysis.budget.Verdict": _rules(own="cause reason error", plain="progress"),
    "analysis.matrix.Cell": _rules(own="case release measured calculated"),
    "analysis.matrix.Matrix": {},
    "analysis.memory.Curve": _rules(own="name", plain="x at_once"),
    "analysis.memory.Memory": _rules(own="dtype"),
    "diagnosis.memory_cures.MemoryCure": _rules(own="cost fix", settings="flags"),
    "analysis.newline_grid.Layout": _rules(own="fix place verdict"),
    "analysis.newline_grid.NewlineGrid": {},
    "analysis.scan.Scan": _rules(
        own="counts unit", plain="histogram failing tiles", settings="flags"
    ),
    "analysis.scan.Scanned": _rules(private="name", own="outcome code sizes detail"),
    "analysis.verify.Verification": {},
    "analysis.budget_map.VideoMap": _rules(
        own="causes", plain="sizes frames most_frames lengths faults"
    ),
    "analysis.worst_case.WorstCase": {},
    "generate.advice.Recommendation": _rules(label="headline reasons setting", plain="loops"),
    "generate.engines.base.Generation": _rules(
        free="text reasoning tool_calls",
        own="finish_reason",
        error="error",
        tokens="pieces top_logprobs",
        plain="token_ids token_ends logprobs entropies",
    ),
    "generate.engines.settings.Settings": _rules(
        label="stop dry_sequence_breakers",
        own="unset",
        plain="stop_token_ids logit_bias repetition_detection",
    ),
    "generate.growth.Growth": {},
    "generate.growth.Measurement": _rules(error="error"),
    "generate.guard.Classification": _rules(
        label="categories excluded answer probabilities offered"
    ),
    "generate.guard.Classifications": {},
    "generate.id_comparison.IdComparison": {},
    "generate.id_comparison.Tokenized": _rules(error="error"),
    "generate.outputs.Outputs": _rules(free="texts"),
    "generate.outputs.Reading": _rules(error="detail"),
    "generate.sweep.Run": _rules(label="setting prompt"),
    "generate.sweep.Sweep": _rules(
        label="settings prompts lacking", plain="seeds", error="stopped"
    ),
    "generate.triage.Check": _rules(own="name cause", error="evidence"),
    "generate.triage.Triage": _rules(own="cause"),
}


def name_of(owner: type) -> str:
    return f"{owner.__module__.removeprefix('mmlab.')}.{owner.__name__}"


def _is_plain(hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is tuple and inner[-1] is ...:
        choices = get_args(inner[0]) if get_origin(inner[0]) is types.UnionType else inner[:1]
        return all(map(dataclasses.is_dataclass, choices))
    if origin in (tuple, Union, types.UnionType):
        return all(map(_is_plain, inner))
    is_number = hint in (int, float, bool, types.NoneType)
    return is_number or origin is Literal or dataclasses.is_dataclass(hint)


@cache
def rules_of(owner: type) -> dict[str, Rule | None]:
    """Each field's rule, or None where the list has none."""
    listed: dict[str, Rule] = {}
    for base in reversed(owner.__mro__):
        listed |= FIELDS.get(name_of(base), {})
    hints = get_type_hints(owner)
    return {
        each.name: listed.get(each.name) or ("plain" if _is_plain(hints[each.name]) else None)
        for each in dataclasses.fields(owner)
    }


def _rule(owner: Any, name: str) -> Rule | None:
    is_quote = isinstance(owner, Finding) and quotes_unknown_error(owner)
    if is_quote and name in ("message", "evidence", "error"):
        return "error"
    owner_class: type = type(owner)
    return rules_of(owner_class)[name]


def map_fields(value: Any, change: Callable[[Any, str, Rule | None, Any], Any]) -> Any:
    """A copy in which each field that is not plain is `change(owner, name, rule, its value)`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = {}
        for name in (each.name for each in dataclasses.fields(value)):
            rule, inner = _rule(value, name), getattr(value, name)
            if rule not in (None, "private", "dropped"):
                inner = map_fields(inner, change)
            changed[name] = inner if rule == "plain" else change(value, name, rule, inner)
        return dataclasses.replace(value, **changed)
    if isinstance(value, dict):
        return {key: map_fields(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(
            item if type(item) is int else map_fields(item, change) for item in value
        )
    return value


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """For the strings of one field, keys included. A class inside it has rules of its own."""
    if isinstance(value, dict):
        return {map_strings(k, change): map_strings(item, change) for k, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map_strings(item, change) for item in value)
    if value is None or isinstance(value, (int, float)) or dataclasses.is_dataclass(value):
        return value
    return change(str(value))


def strings_of(value: Any) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    map_strings(value, note)
    return found

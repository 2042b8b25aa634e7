"""The engine for a transformers model in this process."""

import copy
import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
import transformers

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.messages import fixed, join, say
from mmlab.core.progress import Report, silent
from mmlab.core.request import Request
from mmlab.core.result import Basis
from mmlab.generate.engines.base import (
    UNFINISHED,
    Engine,
    Generation,
    Job,
    Results,
    Snapshots,
    report_part,
    with_notes,
)
from mmlab.generate.engines.body import server_only_fields
from mmlab.generate.engines.faults import with_faults
from mmlab.generate.engines.local import loading
from mmlab.generate.engines.local.decoding import Decoder
from mmlab.generate.engines.local.encoding import Encoder, Inputs, can_stack, stack
from mmlab.generate.engines.local.faults import check_fault, faulty_weights
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.steps import mrope_modules, reset_mrope, run_prefill
from mmlab.generate.engines.settings import MODEL_DEFAULTS, Settings

_MAX_STACKED_PROMPTS = 32
_MAX_STACKED_TOKENS = 8192  # in one prefill of several prompts, padding included


def _with_answer_start(inputs: Inputs, start: Sequence[int]) -> Inputs:
    """Return the inputs with text tokens appended to the prompt."""
    added = {"input_ids": start, "attention_mask": [1] * len(start)}
    added |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), [0] * len(start))
    return inputs | {
        name: torch.cat([inputs[name], inputs[name].new_tensor([list(values)])], 1)
        for name, values in added.items()
        if name in inputs
    }


class LocalEngine(Engine):
    """A loaded model. `stand_in_note` is set if it stands in for another one."""

    device: str

    def __init__(
        self, model: Any, processor: Any, plan: loading.Plan, stand_in_note: str = ""
    ) -> None:
        self._decoder = Decoder(model)  # copies share it, so closing one frees the weights
        self.encoder = Encoder(plan.model, processor)
        self.processor, self.plan = processor, plan
        self.deployment, self.device = Deployment(plan.model), plan.hardware.device
        self.max_batch: int | None = None  # None: as many rows as fit in memory
        precision = " ".join(filter(None, (plan.quantization, plan.dtype)))
        versions = (
            f"transformers {transformers.__version__}",
            f"{precision} on {plan.hardware.name}",
        )
        name = f"{plan.model} (stand-in)" if stand_in_note else plan.model
        notes = tuple(filter(None, (stand_in_note, *plan.warnings)))
        self.basis = Basis("measured", name, versions, notes)

    @property
    def model(self) -> Any:
        if self._decoder.model is None:
            raise MmlabError(say("engines.closed"))
        return self._decoder.model

    def with_fault(self, name: str) -> "LocalEngine":
        check_fault(name, self.encoder, self.model)
        engine = copy.copy(self)
        engine.basis = with_faults(self.basis, (name,))
        engine.encoder = replace(self.encoder, faults=(*self.encoder.faults, name))
        return engine

    def with_ids(self, ids: Sequence[int]) -> "LocalEngine | None":
        if not self.encoder.takes_images:
            return None
        engine = copy.copy(self)
        engine.encoder = replace(self.encoder, forced_ids=ids)
        return engine

    def close(self) -> None:
        self._decoder.free_graph()
        self._decoder.model = None
        gc.collect()
        torch.cuda.empty_cache()

    def _eos_ids(self) -> list[int]:
        ids = self.model.generation_config.eos_token_id
        ids = ids if isinstance(ids, list) else [ids]
        return sorted({*ids, self.encoder.tokenizer.eos_token_id} - {None})

    def special_ids(self) -> dict[str, list[int]]:
        return {"bos": self.encoder.bos(), "stop": self._eos_ids()}

    def model_defaults(self) -> dict[str, Any]:
        config = self.model.generation_config.to_diff_dict()  # vLLM ignores do_sample too
        return {name: config[name] for name in MODEL_DEFAULTS if config.get(name) is not None}

    def prompt_ids(self, request: Request) -> list[int]:
        return list(self.encoder.encode(request)["input_ids"][0].tolist())

    def to_device(self, inputs: Inputs) -> Inputs:
        model, ids = self.model, inputs["input_ids"]
        if not ids.numel() or ids.max() >= model.get_input_embeddings().num_embeddings:
            raise MmlabError(say("engines.invalid-prompt"))
        return {
            name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Prepare the model for inference with this engine's faults, and restore it afterwards."""
        faults = self.encoder.faults
        with (
            loading.explain_errors(self.plan.model),
            loading.ready_for_inference(self.model),
            faulty_weights(self.model, faults),
        ):
            try:
                yield
            finally:
                reset_mrope(self.model)
                if {"float16", "global-rope"} & set(faults):  # the graph reads the faulty tensors
                    self._decoder.free_graph()

    def score(self, ids: Sequence[int]) -> list[float]:
        with self.running():
            tokens = self.to_device({"input_ids": torch.tensor([list(ids)])})["input_ids"]
            with torch.inference_mode():
                logits = self.model(input_ids=tokens, use_cache=False).logits[0, :-1]
                # In chunks, since a float32 copy of all the logits is large.
                chunks = zip(logits.split(64), tokens[0, 1:, None].split(64), strict=True)
                scores = [part.float().log_softmax(1).gather(1, target) for part, target in chunks]
                return list(torch.cat(scores)[:, 0].tolist())

    def encode(self, request: Request, rows: Sequence[Settings]) -> Inputs:
        """Return the model's inputs, after checking that it can run the request as asked."""
        unsupported = [*server_only_fields(request), *request.unjudged]
        unsupported += [fixed(clip.modality) for clip in request.clips]
        if request.uses_tools:
            unsupported.append(fixed("tools"))
        if any(row.repetition_detection for row in rows):
            unsupported.append(fixed("repetition_detection"))
        if unsupported:
            names = join(dict.fromkeys(unsupported), ", ")
            raise MmlabError(say("engines.needs-server", names=names))
        inputs = self.encoder.encode(request)
        length, max_tokens = inputs["input_ids"].shape[1], max(row.max_tokens for row in rows)
        config = self.model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None)
        if context and length + max_tokens > context:
            raise MmlabError(
                say("engines.too-long", length=length, max_tokens=max_tokens, context=context)
            )
        if any(token >= config.vocab_size for row in rows for token in row.logit_bias):
            raise MmlabError(say("engines.invalid-logit-bias", vocab_size=config.vocab_size))
        return inputs

    def new_row(self, settings: Settings, prompt: list[int]) -> Row:
        eos = [] if "no-stop-token" in self.encoder.faults else self._eos_ids()
        return Row(settings, prompt, eos, self.encoder.decode)

    def run(
        self, jobs: Sequence[Job], report: Report = silent, snapshots: Snapshots | None = None
    ) -> Results:
        if len({id(request) for request, _ in jobs}) != 1:
            return self._run_different_prompts(jobs, report)
        rows = [settings for _, settings in jobs]
        return self._run_one_prompt(
            jobs[0][0], rows, report, {} if snapshots is None else snapshots
        )

    def continue_from(
        self, request: Request, settings: Settings, start: Sequence[int]
    ) -> Generation:
        """Return an answer that begins with the ids `start`. It has no logprobs.

        The given ids count as the answer's for the penalties, but not towards max_tokens.
        """
        whole = replace(settings, max_tokens=len(start) + settings.max_tokens)
        inputs = self.encode(request, [whole])
        row = self.new_row(replace(settings, logprobs=False), inputs["input_ids"][0].tolist())
        with self.running():
            inputs = self.to_device(_with_answer_start(inputs, start))
            row.begin_with(start)
            if not row.finish_reason:
                list(self._decoder.decode(run_prefill(self.model, inputs), [row]))
        return replace(self._generation(row, row.settings), mean_logprob=None)

    def _run_one_prompt(
        self, request: Request, rows: Sequence[Settings], report: Report, snapshots: Snapshots
    ) -> Results:
        """Answer with all rows sharing one prefill, in as few batches as memory allows."""
        started = time.perf_counter()
        inputs = self.encode(request, rows)
        prompt, max_tokens = inputs["input_ids"][0].tolist(), max(row.max_tokens for row in rows)
        waiting: dict[Settings, list[int]] = {}  # greedy rows that differ only in seed run once
        for index, settings in enumerate(rows):
            distinct = replace(settings, seed=0) if settings.greedy else settings
            waiting.setdefault(distinct, []).append(index)
        total, limit = len(waiting), self.max_batch or len(waiting)
        with self.running():
            inputs = self.to_device(inputs)
            while waiting:
                batch: list[Row] = []
                try:
                    prefill = run_prefill(self.model, inputs)
                    free_bytes = loading.find_hardware(self.device).free_bytes
                    fit = self._decoder.rows_that_fit(prefill, max_tokens, free_bytes)
                    size = min(limit, self.max_batch or max(fit, 1))
                    batch = [self.new_row(settings, prompt) for settings in list(waiting)[:size]]
                    for row in batch:
                        row.seconds = time.perf_counter() - started
                        for index in waiting[row.settings]:
                            snapshots[index] = partial(self._generation, row, rows[index])
                    progress = report_part(report, total - len(waiting), len(batch), total)
                    for row in self._decoder.decode(prefill, batch, progress, preallocate=fit > 0):
                        for index in waiting.pop(row.settings):
                            yield index, self._generation(row, rows[index])
                except torch.OutOfMemoryError:
                    if not self._decoder.free_graph() and len(batch) <= 1:
                        raise
                    if batch:
                        limit = max(1, len(batch) // 2)

    def _run_different_prompts(self, jobs: Sequence[Job], report: Report) -> Results:
        """Answer the requests in padded batches, where the model and its inputs allow that."""
        waiting: list[tuple[int, Inputs]] = []
        # From this length on, Llama 4 scales attention by an index that includes the padding.
        max_padded = getattr(self.model.config.get_text_config(), "floor_scale", math.inf)
        for index, (request, settings) in enumerate(jobs):
            report("Generating", (index - len(waiting)) / len(jobs))
            inputs = self.encode(request, [settings])
            length = inputs["input_ids"].shape[1]
            is_too_long = length + settings.max_tokens >= max_padded
            if is_too_long or mrope_modules(self.model) or not can_stack(inputs):
                yield index, self.run_one(request, settings)
                continue
            lengths = [length, *(other["input_ids"].shape[1] for _, other in waiting)]
            is_full = len(waiting) >= (self.max_batch or _MAX_STACKED_PROMPTS)
            if is_full or max(lengths) * len(lengths) > _MAX_STACKED_TOKENS:
                yield from self._run_stacked(waiting, jobs)
                waiting = []
            waiting.append((index, inputs))
        yield from self._run_stacked(waiting, jobs)

    def _run_stacked(self, prompts: list[tuple[int, Inputs]], jobs: Sequence[Job]) -> Results:
        """Answer the prompts as one batch, or as two halves if that runs out of memory."""
        if len(prompts) <= 1:
            for index, _ in prompts:
                yield index, self.run_one(*jobs[index])
            return
        rows = {
            index: self.new_row(jobs[index][1], inputs["input_ids"][0].tolist())
            for index, inputs in prompts
        }
        with self.running():
            batch = self.to_device(stack([inputs for _, inputs in prompts]))
            try:
                done = list(self._decoder.decode(run_prefill(self.model, batch), [*rows.values()]))
            except torch.OutOfMemoryError:
                done = []
        if done:
            for index, row in rows.items():
                yield index, self._generation(row, row.settings)
        else:
            yield from self._run_stacked(prompts[: len(prompts) // 2], jobs)
            yield from self._run_stacked(prompts[len(prompts) // 2 :], jobs)

    def _count_image_tokens(self, prompt: Sequence[int]) -> int | None:
        """Return how many of the ids the model replaces with image embeddings."""
        if not self.encoder.takes_images:
            return 0
        image_id = getattr(self.model.config, "image_token_id", None)
        return None if image_id is None else prompt.count(image_id)

    def _generation(self, row: Row, settings: Settings) -> Generation:
        basis = self.basis
        if self._decoder.why_eager:
            basis = with_notes(basis, say("engines.eager", why=self._decoder.why_eager))
        finite = not any(map(math.isnan, row.logprobs))
        answer = Generation(
            basis=basis,
            settings=settings,
            text=row.text,
            finish_reason=row.finish_reason or UNFINISHED,
            token_ids=tuple(row.tokens),
            prompt_tokens=len(row.prompt),
            image_tokens=self._count_image_tokens(row.prompt),
            seconds=row.seconds,
            finite=finite,
            mean_logprob=fmean(row.logprobs) if finite and row.logprobs else None,
            token_ends=self.encoder.token_ends(row.tokens),
        )
        if not settings.logprobs:
            return answer
        decode = self.encoder.tokenizer.decode
        return replace(
            answer,
            pieces=tuple(decode([token]) for token in row.tokens),
            logprobs=tuple(row.logprobs),
            entropies=tuple(row.entropies[: len(row.tokens)]),
            top_logprobs=tuple(
                # Reversed, so that the likelier of two tokens with the same text is kept.
                {decode([token]): logprob for token, logprob in reversed(top.items())}
                for top in row.top_logprobs[: len(row.tokens)]
            ),
        )

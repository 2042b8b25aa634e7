"""The engine for a transformers model in this process."""

import copy
import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
    as_overflow,
    likeliest_first,
    with_notes,
)
from mmlab.generate.engines.body import as_sent, server_only_fields
from mmlab.generate.engines.faults import with_faults
from mmlab.generate.engines.local import loading
from mmlab.generate.engines.local.decoding import MAX_ROWS, Batch, Decoder, Prompt, fail_rows
from mmlab.generate.engines.local.encoding import Encoder, Inputs, with_answer
from mmlab.generate.engines.local.faults import check_fault, faulty_weights
from mmlab.generate.engines.local.image_features import ImageFeatures
from mmlab.generate.engines.local.jobs import Group, JobQueue, group_jobs
from mmlab.generate.engines.local.prefill import reset_mrope
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.sdpa import repeating_keys
from mmlab.generate.engines.local.turns import sole_use
from mmlab.generate.engines.settings import MODEL_DEFAULTS, Settings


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
        self.quantization = plan.quantization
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
        with suppress(MmlabError), sole_use(self.model, silent):  # it may be closed already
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
    def running(self, report: Report = silent) -> Iterator[None]:
        """Prepare the model for inference with this engine's faults, and restore it afterwards."""
        faults = self.encoder.faults
        with (
            sole_use(self.model, report),
            loading.explain_errors(self.plan.model),
            loading.ready_for_inference(self.model),
            repeating_keys(),
            faulty_weights(self.model, faults),
        ):
            try:
                yield
            finally:
                reset_mrope(self.model)
                if {"float16", "global-rope"} & set(faults):  # the graph reads the faulty tensors
                    self._decoder.free_graph()

    def checked(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits, unless they have overflowed in a float16 that nobody asked for."""
        if self.plan.checks_logits and not logits.amax(-1).isfinite().all():
            raise MmlabError(say("engines.overflow"))
        return logits

    def score(self, ids: Sequence[int]) -> list[float]:
        with self.running():
            tokens = self.to_device({"input_ids": torch.tensor([list(ids)])})["input_ids"]
            with torch.inference_mode():
                logits = self.checked(self.model(input_ids=tokens, use_cache=False).logits[0, :-1])
                # In chunks, since a float32 copy of all the logits is large.
                chunks = zip(logits.split(64), tokens[0, 1:, None].split(64), strict=True)
                scores = [part.float().log_softmax(1).gather(1, target) for part, target in chunks]
                return list(torch.cat(scores)[:, 0].tolist())

    def _check_settings(self, settings: Settings, length: int) -> None:
        """Raise unless the model can run these settings after a prompt of `length` tokens."""
        if settings.repetition_detection:
            raise MmlabError(say("engines.needs-server", names=fixed("repetition_detection")))
        config, max_tokens = self.model.config.get_text_config(), settings.max_tokens
        context = getattr(config, "max_position_embeddings", None)
        if context and length + max_tokens > context:
            raise MmlabError(
                say("engines.too-long", length=length, max_tokens=max_tokens, context=context)
            )
        if any(token >= config.vocab_size for token in settings.logit_bias):
            raise MmlabError(say("engines.invalid-logit-bias", vocab_size=config.vocab_size))

    def encode(self, request: Request, rows: Sequence[Settings] = ()) -> Inputs:
        """Return the model's inputs, after checking that it can run the request as asked."""
        unsupported = [*server_only_fields(request), *request.unjudged]
        unsupported += [fixed(clip.modality) for clip in request.clips]
        if request.uses_tools:
            unsupported.append(fixed("tools"))
        if unsupported:
            names = join(dict.fromkeys(unsupported), ", ")
            raise MmlabError(say("engines.needs-server", names=names))
        inputs = self.encoder.encode(request)
        for settings in rows:
            self._check_settings(settings, inputs["input_ids"].shape[1])
        return inputs

    def new_row(self, settings: Settings, prompt: list[int]) -> Row:
        eos = [] if "no-stop-token" in self.encoder.faults else self._eos_ids()
        return Row(settings, prompt, eos, self.encoder.decode)

    def run(
        self, jobs: Sequence[Job], report: Report = silent, snapshots: Snapshots | None = None
    ) -> Results:
        return self._run(JobQueue(group_jobs(jobs)), report, {} if snapshots is None else snapshots)

    def continue_from(
        self, request: Request, settings: Settings, start: Sequence[int], report: Report = silent
    ) -> Generation:
        """Return an answer that begins with the ids `start`. It has no logprobs.

        The given ids count as the answer's for the penalties, but not towards max_tokens.
        """
        group = Group(request, {0: replace(settings, logprobs=False)}, answer_start=start)
        answer = dict(self._run(JobQueue([group]), report, {}))[0]
        if answer.error:
            raise MmlabError(answer.error)
        return replace(answer, mean_logprob=None)

    def _encode_group(self, group: Group, rows: Sequence[Settings]) -> Prompt:
        """Return the group's inputs and rows. A row that cannot run has already failed."""
        started = time.perf_counter()
        try:
            if group.is_too_large:
                raise MmlabError(say("engines.out-of-memory", model=self.plan.model))
            inputs = self.encode(as_sent(group.request, rows[0]))
            ids = inputs["input_ids"][0].tolist()
            inputs = self.to_device(with_answer(inputs, group.answer_start))
        except Exception as error:  # a processor rejects odd inputs with errors of any class
            failed = [self.new_row(settings, []) for settings in rows]
            fail_rows(failed, error)
            return Prompt({}, failed)
        seconds = time.perf_counter() - started
        prompt = Prompt(inputs, [self.new_row(settings, ids) for settings in rows])
        for row in prompt.rows:
            row.seconds = seconds
            row.begin_with(group.answer_start)
            try:
                self._check_settings(row.settings, prompt.length)
            except MmlabError as error:
                fail_rows([row], error)
        return prompt

    def _prompts(self, queue: JobQueue) -> Iterator[Prompt]:
        """Encode each group when the batch asks for it."""
        while queue.waiting:
            group = queue.waiting[0]  # it keeps its turn if its encoding runs out of memory
            distinct = list(group.distinct_jobs())
            prompt = self._encode_group(group, [group.jobs[indices[0]] for indices in distinct])
            queue.waiting.popleft()
            for row, indices in zip(prompt.rows, distinct, strict=True):
                queue.started[row] = group, indices
            yield prompt

    def _answers(self, queue: JobQueue, row: Row, snapshots: Snapshots) -> Results:
        """Yield the answers of a row's jobs if it has finished, and else note where they stand."""
        if not row.finish_reason:
            for index, settings in queue.jobs_of(row):
                snapshots[index] = partial(self._generation, row, settings)
            return
        for index, settings in queue.jobs_of(row):
            answer = self._generation(row, settings)
            snapshots[index] = partial(replace, answer)  # lets go of the row and its prompt
            yield index, answer
        queue.finish(row)

    def _run(self, queue: JobQueue, report: Report, snapshots: Snapshots) -> Results:
        """Answer the jobs in a batch. If memory runs out, its rows restart in a smaller one."""
        max_rows = limit = self.max_batch or MAX_ROWS
        features = ImageFeatures(max_bytes=2**24)  # it always keeps the last, which is needed next
        with self.running(report):
            while queue.waiting:
                free_bytes = loading.find_hardware(self.device).free_bytes
                prompts = self._prompts(queue)
                try:
                    for rows in Batch(self._decoder, prompts, features, limit, free_bytes).run():
                        for row in rows:
                            yield from self._answers(queue, row, snapshots)
                        report("Generating", queue.fraction_done())
                except torch.OutOfMemoryError:
                    width = min(limit, len(queue.started))
                    queue.restart()
                    self._decoder.free_graph()
                    if limit == 1:
                        queue.waiting[0].is_too_large = True
                    limit = max_rows if limit == 1 else max(1, width // 2)

    def _count_image_tokens(self, prompt: Sequence[int]) -> int | None:
        """Return how many of the ids the model replaces with image embeddings."""
        if not self.encoder.takes_images:
            return 0
        image_id = getattr(self.model.config, "image_token_id", None)
        return None if image_id is None else prompt.count(image_id)

    def _generation(self, row: Row, settings: Settings) -> Generation:
        basis = self.basis
        if row.error:
            return Generation(basis, settings, "", row.finish_reason, error=row.error)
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
        if self.plan.checks_logits and not finite:
            return as_overflow(answer)
        if not settings.logprobs:
            return answer
        decode = self.encoder.tokenizer.decode
        return replace(
            answer,
            pieces=tuple(decode([token]) for token in row.tokens),
            logprobs=tuple(row.logprobs),
            entropies=tuple(row.entropies[: len(row.tokens)]),
            top_logprobs=tuple(
                likeliest_first((decode([token]), logprob) for token, logprob in top.items())
                for top in row.top_logprobs[: len(row.tokens)]
            ),
        )

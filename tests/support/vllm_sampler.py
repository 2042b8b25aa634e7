"""Runs in vLLM's environment, and saves the distributions that its sampler gives for logits."""

import sys
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import (
    BatchUpdate,
    LogitBiasLogitsProcessor,
    LogitsProcessors,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.sample.sampler import Sampler


def sample(logits, settings, prompts, answers):
    count, vocabulary = logits.shape
    rows = [SamplingParams(**values) for values in settings]
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=count))
    kinds = (MinTokensLogitsProcessor, LogitBiasLogitsProcessor, MinPLogitsProcessor)
    processors = [kind(config, torch.device("cpu"), False) for kind in kinds]
    added = [(index, row, prompts[index], answers[index]) for index, row in enumerate(rows)]
    for processor in processors:
        processor.update_state(BatchUpdate(count, (), added, ()))

    def column(name):
        return torch.tensor([float(getattr(row, name)) for row in rows])

    metadata = SamplingMetadata(
        temperature=column("temperature"),
        all_greedy=False,
        all_random=False,
        top_p=column("top_p"),
        top_k=torch.tensor(
            [row.top_k if 0 < row.top_k < vocabulary else vocabulary for row in rows]
        ),
        generators={},
        max_num_logprobs=-1,
        no_penalties=False,
        prompt_token_ids=torch.tensor(prompts),
        frequency_penalties=column("frequency_penalty"),
        presence_penalties=column("presence_penalty"),
        repetition_penalties=column("repetition_penalty"),
        output_token_ids=answers,
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(processors),
    )
    output = Sampler("processed_logprobs")(logits.clone(), metadata)
    return output.logprobs_tensors.logprobs, output.sampled_token_ids[:, 0]


def distributions(logits, settings, prompts, answers):
    """Return the probabilities, the chosen tokens, and the logprobs after the penalties alone."""
    logprobs, tokens = sample(logits, settings, prompts, answers)
    uncut = [values | {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0} for values in settings]
    return logprobs.exp(), tokens, sample(logits, uncut, prompts, answers)[0]


if __name__ == "__main__":
    topk_topp_sampler.HAS_TRITON = False  # its kernel needs a GPU; the sort is its reference
    torch.save(distributions(*torch.load(sys.argv[1])), sys.argv[2])

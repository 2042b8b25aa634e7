"""The sampler against vLLM's own, and its additions against transformers and their definitions."""

import os
import random
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from mmlab.generate.engines.local.repeats import RepeatPenalties
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.sampling import Sampler, batch_order
from mmlab.generate.engines.settings import Settings
from tests.support import assets
from tests.upstream.test_decoding import DEVICES, NEEDS_GPU

VOCABULARY = 30_011
CHOICES = {
    "temperature": [0, 0.005, 0.3, 0.7, 1, 2],
    "top_p": [1, 1e-6, 0.1, 0.5, 0.9, 0.999],
    "top_k": [0, -1, 1, 40, 3000, 10**6],
    "min_p": [0, 0, 0.02, 0.5],
    "repetition_penalty": [1, 0.8, 1.3],
    "presence_penalty": [0, -1, 1.5],
    "frequency_penalty": [0, 0.7],
    "min_tokens": [0, 6, 7],
    "logit_bias": [{}, {}, {3: 4.0, 20_000: -100.0}],
}


def random_cases(count=160):
    """Logits from peaked to quite flat, some with the ties that bfloat16 makes."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    settings = [
        {name: rng.choice(options) for name, options in CHOICES.items()} for _ in range(count)
    ]
    settings = [values | {"stop_token_ids": [5]} for values in settings]
    settings.sort(key=lambda values: batch_order(Settings(**values)))
    spreads = torch.tensor([[rng.choice([0, 0.01, 1, 4, 10])] for _ in settings])
    logits = torch.randn(count, VOCABULARY, generator=generator) * spreads
    logits[:, :12] += 3.5 * spreads  # the tokens that penalties meet must matter
    logits[::3] = logits[::3].bfloat16().float()
    prompts = [rng.choices(range(12), k=6) for _ in settings]
    answers = [rng.choices(range(12), k=rng.choice([2, 6, 6, 9])) for _ in settings]
    return logits, settings, prompts, answers


def ours(logits, settings, prompts, answers):
    """Return each row's distribution. A greedy row has all its mass on one token."""
    rows = [
        Row(Settings(**values), ids, [], str) for values, ids in zip(settings, prompts, strict=True)
    ]
    for row, answer in zip(rows, answers, strict=True):
        row.tokens = list(answer)
    sampler = Sampler(rows, VOCABULARY, logits.device)
    scores = sampler.apply_penalties(logits)[sum(row.settings.greedy for row in rows) :]
    weights = sampler.to_weights(scores, scores.amax(2)).flatten(1)[:, :VOCABULARY]
    weights = weights / weights.sum(1, keepdim=True)
    greedy = sampler.choose(logits)[: len(rows) - len(weights), 0]
    return torch.cat([torch.nn.functional.one_hot(greedy, VOCABULARY), weights]).cpu()


def test_distributions_equal_those_of_vllms_sampler(tmp_path):
    cases = random_cases()
    torch.save(cases, tmp_path / "cases.pt")
    script = Path(assets.__file__).with_name("vllm_sampler.py")
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [assets.cpu_vllm_python(), script, tmp_path / "cases.pt", tmp_path / "theirs.pt"]
    subprocess.run(command, env=os.environ | quiet, check=True)
    theirs, tokens, penalised = torch.load(tmp_path / "theirs.pt")
    together = ours(*cases)
    for index, settings in enumerate(cases[1]):
        alone = ours(*(column[index : index + 1] for column in cases))[
            0
        ]  # which may take the shortcut
        assert torch.equal(alone > 1e-20, together[index] > 1e-20), settings
        assert (alone - together[index]).abs().sum() < 1e-4, settings
        if settings["temperature"] == 0:
            assert alone.argmax() == tokens[index], settings
            continue
        # vLLM's sort leaves tokens that it scores equally in any order, so those are pooled.
        kind = penalised[index].unique(return_inverse=True)[1]
        difference = alone - theirs[index]
        pooled = torch.zeros(VOCABULARY).index_add_(0, kind, difference)
        ranked = alone.sort().values - theirs[index].sort().values
        assert ranked.abs().sum() < 1e-3, settings  # it adds up in float32
        assert pooled.abs().sum() < 2e-3, settings


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_gpu_makes_the_same_distributions(device):
    logits, *rest = random_cases()
    assert ((ours(logits.to(device), *rest) - ours(logits, *rest)).abs().sum(1) < 2e-3).all()


@pytest.mark.parametrize("device", DEVICES)
def test_draws_follow_the_probabilities_over_seeds_and_steps(device):
    chances = {0: 0.4, 7: 0.1, 519: 0.3, 512: 0.15, 1299: 0.05}  # in three blocks
    logits = torch.full((200, 1300), -torch.inf, device=device)
    logits[:, list(chances)] = torch.tensor(list(chances.values()), device=device).log()
    sampler = Sampler([Row(Settings(seed=s), [1], [], str) for s in range(200)], 1300, device)
    draws = torch.cat([sampler.choose(logits) for _ in range(90)], 1)
    counts = Counter(draws.flatten().tolist())
    assert {token: n / draws.numel() for token, n in counts.items()} == pytest.approx(
        chances, abs=0.012
    )
    by_chance = sum(chance**2 for chance in chances.values())
    for equal in (draws[1:] == draws[:-1], draws[:, 1:] == draws[:, :-1]):
        assert float(equal.float().mean()) == pytest.approx(by_chance, abs=0.015)


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_of_nan_gives_id_0_and_spares_its_neighbour(device):
    rows = [Row(Settings(top_p=0.5, top_k=9), [1], [], str) for _ in range(2)]
    logits = torch.zeros(2, 5000, device=device)
    logits[0], logits[1, 77] = torch.nan, 50
    assert Sampler(rows, 5000, device).choose(logits).tolist() == [[0], [77]]
    assert Sampler(rows[:1], 5000, device).choose(logits[:1]).tolist() == [[0]]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_no_repeat_ngram_size_bans_what_transformers_bans(size):
    tokens = random.Random(size).choices(range(3), k=130)
    repeats = RepeatPenalties(Settings(no_repeat_ngram_size=size), tokens[:70], str)
    for end in range(70, 130):
        ban = transformers.NoRepeatNGramLogitsProcessor(size)
        scores = ban(torch.tensor([tokens[:end]]), torch.zeros(1, 3))[0]
        assert set(repeats.penalties()) == set(scores.isinf().nonzero()[:, 0].tolist())
        repeats.add(tokens[end])


@pytest.mark.parametrize(
    ("text", "penalties"),
    [
        ("abcde ab", {"c": 0.8}),
        ("abcde abcd", {"e": 0.8 * 1.75**2}),
        ("abx zaby zab", {"x": 0.8, "y": 0.8 * 1.75**2}),
        ("abcde a", {}),
        ("ab:cde ab:cd", {"e": 0.8}),  # a breaker ends the match
        ("ab\n ab", {}),  # and is never held back itself
    ],
)
def test_dry_grows_with_the_length_of_the_repeat(text, penalties):
    repeats = RepeatPenalties(
        Settings(dry_multiplier=0.8), list(text.encode()), lambda ids: chr(ids[0])
    )
    assert {chr(token): by for token, by in repeats.penalties().items()} == pytest.approx(penalties)

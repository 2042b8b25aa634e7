"""What `recommend` makes of a sweep's answers."""

import json
import shlex

import pytest

import mmlab
from mmlab.generate.runs import Estimate, character_error_rate
from tests.support.scripted import Scripted

LOOP = {"text": "and then it rained, " * 12, "finish_reason": "length"}
SMALL, MEDIUM, LARGE = ({"max_pixels": pixels} for pixels in (50176, 200704, 802816))
GREEDY = {"greedy": {"temperature": 0}, "penalty": {"temperature": 0, "repetition_penalty": 1.3}}
NOT_ENOUGH = "not enough evidence"


def truth(name):
    return f"Order {name} for twelve brass hinges was paid in full, and the balance is 0.00 euros."


def sweep(answer, count=12, images=True, **options):
    names = [f"p{number}" for number in range(count)]
    image = [(1200, 1600)] if images else []
    prompts = {name: [{"role": "user", "content": [*image, name]}] for name in names}
    if "settings" not in options:
        options = {"mm_processor_kwargs": [SMALL, MEDIUM, LARGE], "temperature": 0} | options
    options = {"expected": {name: truth(name) for name in names}, "seeds": 1} | options
    return mmlab.sweep(Scripted(answer), prompts=prompts, baseline=False, **options)


def blurry_when_small(name, settings):
    if settings.mm_processor_kwargs == SMALL:
        return truth(name)[:40]
    is_slip = settings.mm_processor_kwargs == MEDIUM and name == "p3"
    return truth(name).replace("0.00", "0,00") if is_slip else truth(name)


@pytest.mark.parametrize(
    ("text", "expected", "rate"),
    [
        (" a \n\t b ", "a b\r\n", 0),
        ("kitten", "sitting", 3 / 7),
        ("A b", "a b", 1 / 3),
        ("abababab", "ab", 3),
        ("", "abc", 1),
        ("", " ", 0),
    ],
)
def test_the_character_error_rate(text, expected, rate):
    assert character_error_rate(text, expected) == pytest.approx(rate)


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (6, 2.571), (31, 2.042)])
def test_the_interval_is_students(count, t):
    values = [1.0] + [0.0] * (count - 1)  # their standard error is 1 / count
    mean, low, high = Estimate.of(values)
    assert (high - mean, mean - low) == pytest.approx((t / count, t / count), rel=0.01)


def test_the_cheapest_setting_that_is_no_worse_comes_with_its_flag_and_what_it_loses():
    advice = sweep(blurry_when_small).recommend(gpu="L4", max_model_len=8192, max_num_seqs=4096)
    assert advice.values.mm_processor_kwargs == MEDIUM
    assert "256 image tokens instead of 1,024" in advice.summary
    flag, value = shlex.split(advice.flags)
    assert (flag, json.loads(value)) == ("--mm-processor-kwargs", MEDIUM)
    assert [difference.prompt for difference in advice.worse] == ["p3"]
    assert "balance is [-0.00-]{+0,00+} euros." in mmlab.text(advice)
    body = {"messages": [{"role": "user", "content": [(1200, 1600), "p10"]}], "max_tokens": 96}
    server = {"gpu": "L4", "max_model_len": 8192, "max_num_seqs": 4096}
    memory = mmlab.memory(
        "Qwen/Qwen2.5-VL-3B-Instruct", request=body, mm_processor_kwargs=MEDIUM, **server
    )
    assert 0 < advice.at_once == memory.load.at_once < 4096
    command = "vllm serve Qwen/Qwen2.5-VL-3B-Instruct --max-model-len 8192 --max-num-seqs 7"
    assert sweep(blurry_when_small).recommend(serve=command).at_once == 7


def test_a_large_loss_on_a_few_prompts_is_not_taken_for_chance():
    def answer(name, settings):
        is_lost = settings.mm_processor_kwargs != LARGE and name in ("p0", "p1")
        return "The page is blank." if is_lost else truth(name)

    advice = sweep(answer, count=6).recommend()
    assert advice.values.mm_processor_kwargs == LARGE
    assert "no cheaper setting" in advice.summary


def test_a_flag_that_would_hang_the_server_is_not_passed_on_in_silence():
    engine = Scripted(lambda name, _: "safe", "meta-llama/Llama-Guard-4-12B")
    prompts = {f"p{number}": (4000, 4000) for number in range(5)}
    options = {"question": "Safe?", "expected": ["safe"] * 5, "baseline": False, "seeds": 2}
    runs = mmlab.sweep(engine, prompts=prompts, temperature=[0, 1], **options)
    assert "hangs" in mmlab.text(runs.recommend(gpu="A100 80GB", vllm="0.9.2"))
    assert "hangs" not in mmlab.text(runs.recommend(gpu="A100 80GB", vllm="0.10.1"))


@pytest.mark.parametrize("count", [1, 3, 12])
def test_a_large_loss_of_score_is_never_traded_for_fewer_loops(count):
    def answer(name, settings):
        return "It is a form." if settings.repetition_penalty > 1 else LOOP

    score = {"score": lambda text: 1.0 if "rained" in text else 0.1, "expected": None}
    advice = sweep(answer, count, images=False, settings=GREEDY, **score).recommend()
    assert advice.setting is None
    assert "without harm" in advice.summary
    assert "0.10 instead of 1.00" in advice.summary


def test_a_rare_loop_is_kept_where_its_fix_spoils_the_other_answers():
    def answer(name, settings):
        if settings.repetition_penalty > 1:
            return truth(name)[:50]
        return LOOP if name == "p0" else truth(name)

    advice = sweep(answer, images=False, settings=GREEDY).recommend()
    assert advice.setting == "greedy"
    assert "With “penalty” fewer answers are broken, but" in mmlab.text(advice)


def test_a_fix_lists_the_prompt_that_it_spoils():
    def answer(name, settings):
        if settings.repetition_penalty > 1:
            return truth(name).replace("0.00", "0,00") if name == "p7" else truth(name)
        return LOOP if name == "p0" else truth(name)

    advice = sweep(answer, images=False, settings=GREEDY).recommend()
    assert (advice.setting, [worse.prompt for worse in advice.worse]) == ("penalty", ["p7"])
    assert '"repetition_penalty": 1.3' in advice.flags


def test_the_expected_answer_is_no_loop_however_it_repeats():
    text = "and then it rained, " * 60
    engine = Scripted(lambda *_: text)
    assert mmlab.sweep(engine, "Read.", GREEDY, expected=text).rate("greedy", "ok") == (1, 1)


def refused_when_warm(name, settings):
    return LOOP if settings.greedy else {"finish_reason": "error", "error": "HTTP 400"}


def interrupted_at_p2(name, settings):
    if name == "p2":
        raise KeyboardInterrupt
    return truth(name)


def filtered_once(name, settings):
    return {"finish_reason": "content_filter"} if name == "p5" else truth(name)


WARM = {"settings": {"greedy": {"temperature": 0}, "warm": {"temperature": 0.7}}}


@pytest.mark.parametrize(
    ("answer", "options", "words"),
    [
        (refused_when_warm, WARM, "12 of 24 runs were refused"),
        (filtered_once, {}, "3 of 36 runs were refused"),
        (interrupted_at_p2, WARM, "4 of 24 runs finished"),
        (lambda *_: LOOP, WARM, "broken with 2 settings"),
        (blurry_when_small, {"count": 2}, "it takes 5 prompts"),
        (blurry_when_small, {"expected": None}, "Pass expected= or score="),
        (lambda name, _: truth(name), WARM | {"count": 1}, "rests on 2 answers"),
        (lambda name, _: {"text": "Order", "finish_reason": "length"}, {}, "cut off"),
        (lambda name, row: LOOP if row.greedy else truth(name), WARM | {"count": 1}, "one answer"),
    ],
)
def test_refused_unfinished_or_too_few_runs_are_not_enough_evidence(answer, options, words):
    advice = sweep(answer, **options).recommend()
    assert advice.setting is None
    assert NOT_ENOUGH in advice.summary
    assert words in advice.summary


def test_the_rest_of_a_sweep_can_be_compared():
    runs = sweep(filtered_once)
    rest = runs.only([name for name in runs.prompts if name != "p5"])
    assert rest.recommend().values.mm_processor_kwargs == SMALL
    with pytest.raises(mmlab.MmlabError, match="There is no prompt 'p99'"):
        runs.only("p99")


def test_a_scorer_that_fails_on_a_settings_bad_answers_does_not_flatter_it():
    def answer(name, settings):
        return "?" if settings.mm_processor_kwargs != LARGE and name < "p5" else "1"

    advice = sweep(answer, expected=None, score=float).recommend()
    assert advice.values.mm_processor_kwargs == LARGE


@pytest.mark.parametrize(
    "thinking", [{"reasoning": "Let me see. The total"}, {"text": "<think>Let me see. The total"}]
)
def test_a_reasoning_model_that_is_cut_off_needs_more_tokens_and_not_other_sampling(thinking):
    def answer(name, settings):
        is_done = settings.max_tokens > 96 or (not settings.greedy and settings.seed)
        return truth(name) if is_done else thinking | {"finish_reason": "length"}

    advice = sweep(answer, images=False, seeds=4, **WARM).recommend()
    assert (advice.setting, advice.summary[:16]) == (None, "Raise max_tokens")
    assert (
        sweep(answer, images=False, settings=GREEDY, max_tokens=[96, 999])
        .recommend()
        .values.max_tokens
        == 999
    )


def test_a_windowed_ban_is_recommended_with_vllms_processor_and_a_plain_one_is_not():
    def answer(name, settings):
        return truth(name) if settings.no_repeat_ngram_size else LOOP

    window = {"no_repeat_ngram_window": 90, "no_repeat_ngram_whitelist": [7, 8]}
    ban = {"temperature": 0, "no_repeat_ngram_size": 30}
    runs = sweep(answer, images=False, settings={"plain": ban, "window": ban | window, **GREEDY})
    advice = runs.recommend()
    assert (list(runs.lacking), advice.setting) == (["plain"], "window")
    assert "--logits-processors vllm.model_executor.models.deepseek_ocr:" in advice.flags
    assert '"window_size": 90, "whitelist_token_ids": [7, 8]' in mmlab.text(advice)


def test_equal_greedy_seeds_count_once_in_the_banner_and_in_diversity():
    def runs(seeds):
        return mmlab.sweep(Scripted(lambda *_: LOOP), "Hi", GREEDY, seeds=seeds)

    assert runs(4).summary.startswith("2 answers: 2 looping")
    assert runs(4).price("greedy").diversity == runs(1).price("greedy").diversity


def test_an_answer_that_is_cut_off_or_wrong_gets_no_tick():
    cut_off = Scripted(lambda *_: {"text": "The total is", "finish_reason": "length"})
    assert mmlab.text(mmlab.sweep(cut_off, "Hi", GREEDY)).startswith("▲")
    wrong = sweep(blurry_when_small).only(settings=f"mm_processor_kwargs={SMALL}")
    assert "✓" not in mmlab.text(wrong)

"""One local model, used from several threads and stopped from its progress report."""

import _thread
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import PIL.Image
import pytest

import mmlab
from tests.upstream.test_decoding import forward_passes

TEXT = [{"role": "user", "content": "Write a poem about rain."}]
PHOTO = [{"role": "user", "content": [PIL.Image.new("RGB", (80, 60), "red"), "What is it?"]}]
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(checkpoints):
    with mmlab.load(checkpoints["gemma3"], device="cpu", progress=False) as engine:
        yield engine


@contextmanager
def busy(engine):
    """Keep another thread in the middle of an answer until the event that this yields is set."""
    has_begun, may_go_on = threading.Event(), threading.Event()

    def pause(text, fraction):
        has_begun.set()
        assert may_go_on.wait(60)

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(engine.generate, TEXT, progress=pause, **GREEDY)
        assert has_begun.wait(60)
        try:
            yield may_go_on
        finally:
            may_go_on.set()
        assert len(answer.result().token_ids) == GREEDY["max_tokens"]


def test_calls_from_several_threads_give_what_each_gives_alone(engine):
    faulty, twin = engine.with_fault("global-rope"), mmlab.load(engine.model, engine.processor)
    calls = [
        lambda: engine.generate(TEXT, **GREEDY).token_ids,
        lambda: faulty.generate(TEXT, **GREEDY).token_ids,
        lambda: twin.generate(PHOTO, **GREEDY).token_ids,
        lambda: mmlab.inspect(engine, PHOTO, **GREEDY).tokens,
        lambda: mmlab.explain(engine, TEXT, "abc", temperature=0).candidates,
        lambda: engine.score(range(40)),
    ]
    alone = [call() for call in calls]
    assert alone[0] != alone[1]
    with ThreadPoolExecutor(len(calls)) as pool:
        assert list(pool.map(lambda call: call(), calls)) == alone
    assert "get_image_features" not in vars(engine.model.model)


def test_a_waiting_call_says_so_and_runs_afterwards(engine):
    expected, reports = engine.generate(TEXT, **GREEDY), []
    with busy(engine.with_fault("global-rope")) as may_go_on:

        def note(text, fraction):
            reports.append(text)
            may_go_on.set()

        assert engine.generate(TEXT, progress=note, **GREEDY) == expected
    assert (reports[0], reports[-1]) == ("Waiting for another call to this model", "Generating")


def test_an_interrupt_ends_the_wait_and_leaves_the_engine_usable(engine):
    expected = engine.generate(TEXT, **GREEDY)
    with busy(engine), pytest.raises(KeyboardInterrupt):
        engine.generate(TEXT, progress=lambda *_: _thread.interrupt_main(), **GREEDY)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(engine.generate, TEXT, **GREEDY).result(60) == expected


def test_a_scorer_can_use_the_engine_of_its_sweep(engine):
    def score(text):
        return len(engine.generate(TEXT, **GREEDY).token_ids)

    runs = mmlab.sweep(engine, TEXT, {"greedy": GREEDY}, seeds=1, score=score)
    assert runs.runs[0].score == GREEDY["max_tokens"]


CALLS = {
    "generate": lambda engine, stop: engine.generate(PHOTO, progress=stop, **GREEDY),
    "inspect": lambda engine, stop: mmlab.inspect(engine, PHOTO, progress=stop, **GREEDY),
    "branch": lambda engine, stop: mmlab.inspect(engine, TEXT, "abc").branch(
        engine, 1, "x", progress=stop, **GREEDY
    ),
    "classify": lambda engine, stop: mmlab.classify(engine, TEXT, progress=stop),
    "compare_ids": lambda engine, stop: mmlab.compare_ids(
        engine, mmlab.tokens(TEXT, engine.deployment.model), progress=stop
    ),
    "triage": lambda engine, stop: mmlab.triage(engine, TEXT, progress=stop),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_progress_report_stops_a_call_within_a_token(engine, name):
    with forward_passes(engine) as passes:

        def stop(text, fraction):
            if len(passes) >= 4:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            CALLS[name](engine, stop)
    assert len(passes) == 4
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(engine.generate, TEXT, **GREEDY).result(60).token_ids

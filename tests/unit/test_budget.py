import pytest

import mmlab
from mmlab.analysis.budget import with_charts

GUARD = "meta-llama/Llama-Guard-4-12B"
HANGS = {"vllm": "0.9.2", "gpu": "A100"}
PAN = {"mm_processor_kwargs": {"do_pan_and_scan": True}}


def test_the_founding_hang_and_its_cures():
    fit = mmlab.budget((4000, 4000), GUARD, **HANGS)
    assert (fit.outcome, fit.charge, fit.budget) == ("hang", 2467, 2448)
    assert fit.flags == {"max_num_batched_tokens": 2467}
    assert (fit.nearest_sizes, fit.scaled_sizes) == (((4000, 3000),), ((1008, 1008),))
    hanging = [each.release for each in with_charts(fit).by_release if each.outcome == "hang"]
    assert (hanging[0], hanging[-1], fit.next_working_release) == ("0.8.4", "0.10.0", "0.10.1")


@pytest.mark.parametrize(
    ("size", "settings", "cause"),
    [
        ((1024, 1024), HANGS, "encoder-hang"),
        ((7000, 4000), HANGS, None),
        ((4000, 4000), HANGS | {"gpu": "NVIDIA H100 80GB HBM3"}, None),
        ((4000, 4000), HANGS | {"gpu": "NVIDIA A100-SXM4-80GB"}, "encoder-hang"),
        (
            (4000, 4000),
            HANGS | {"gpu": "Tesla T4", "tensor_parallel_size": 8},
            None,
        ),  # the V0 engine
        ((4000, 4000), HANGS | {"offline": True}, None),
        ((4000, 4000), HANGS | {"max_num_batched_tokens": 2466}, "encoder-hang"),
        ((4000, 4000), HANGS | {"mm_processor_kwargs": {"max_patches": 12}}, None),
        ((4000, 4000), {"max_model_len": 2567}, "context-overflow"),
        ((4000, 4000), {"max_model_len": 2568}, None),
        ((64, 64), {"disable_chunked_mm_input": True}, "item-over-batch"),
    ],
)
def test_verdicts(size, settings, cause):
    assert mmlab.budget(size, GUARD, **settings).verdict.cause == cause


def test_pan_and_scan_hangs_while_the_profilers_image_is_too_small_to_crop():
    settings = {"max_num_batched_tokens": 1024, **PAN}
    assert mmlab.budget((4000, 1000), "gemma3", vllm="0.12.0", **settings).outcome == "hang"
    late = mmlab.budget((4000, 1000), "gemma3", vllm="0.13.0", **settings)
    assert late.verdict.cause == "item-over-batch"


def test_many_sizes_get_one_cure():
    sizes = [(600 + number, 900 - number) for number in range(300)]
    found = mmlab.diagnose(
        [{"role": "user", "content": sizes}], model="qwen2.5-vl", vllm="0.35.0", gpu="L4"
    )
    assert found.errors[0].fix.startswith("Scale each image down to at most")
    assert (
        0.8 * 128_000
        < mmlab.cost(found.fit.scaled_sizes, "qwen2.5-vl").images[0].length * 300
        < 128_000
    )


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"vllm": "0.9.2"}, "No GPU was given"),
        ({"vllm": "0.9.2", "gpu": "Voodoo"}, "under 70 GiB"),
        ({"vllm": "9.0.0", "gpu": "L4"}, "treated as 0.36.0"),
        ({"vllm": "0.9.2.dev357+g7f28", "gpu": "L4"}, "treated as 0.9.1"),
        ({"vllm": "0.8.5", "gpu": "A100"}, "40 GB"),
    ],
)
def test_nothing_is_guessed_silently(settings, note):
    assert note in " ".join(mmlab.budget((9, 9), GUARD, **settings).basis.assumptions)

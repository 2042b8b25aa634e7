"""Real vLLM releases against the calculation. CI runs two; `make test-slow` runs more.

Importing a release takes ten seconds, so the tests are in this order: 0.9.2, 0.36.0, patched.
"""

import random
import subprocess
import sys

import psutil
import pytest

import mmlab
from mmlab.analysis.bisect import search
from mmlab.analysis.newline_grid import PLACES, layout_request
from mmlab.core.deployment import Deployment
from mmlab.models.registry import all_families, find_model
from mmlab.read.request import read_request
from mmlab.real.install import cache_root
from scripts import record_commands
from tests.support import assets, generators
from tests.support.clips import TOOL_CHAT, VIDEO_HANG, video_chat, write_tool_model
from tests.support.docstrings import EXAMPLES, run_example
from tests.support.public_face import json_keys, real_commands
from tests.unit.test_diagnose import diagnose_fault
from tests.unit.test_public_face import FIRST

GEMMA, GUARD, MARKER = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B", "<start_of_image>"
PAN = {"do_pan_and_scan": True}


def case(name):
    return mmlab.sample(f"{name}.json")


def on(request, **deployment):
    """A result that carries its own deployment, as verify_many takes them."""
    return mmlab.diagnose(read_request(request), serve=Deployment(**deployment))


def assert_agreement(runs):
    wrong = [run for run in runs if not run.agrees]
    details = [
        f"{r.deployment.command()} {r.deployment.gpu}\n{r.request}\n{mmlab.text(r)}"
        for r in wrong[:6]
    ]
    assert not wrong, "\n".join([f"{len(wrong)} of {len(runs)} disagree", *details])


def random_requests(vllm, count, for_string=GEMMA, for_openai=GEMMA):
    """The last two are the Gemma 3 that is served with each content format."""
    rng = random.Random(f"{vllm} {count}")
    deployments = [
        {"model": for_openai, "performance_mode": "throughput" if vllm == "0.36.0" else "balanced"},
        {"model": for_string, "content_format": "string"},
        {"model": GUARD, "max_model_len": 5000, "max_num_seqs": 1, "gpu": "H100"},
        {
            "model": GUARD,
            "trust_request_mm_kwargs": vllm == "0.36.0",
            "encoder_cache_size": 3000 if vllm == "0.36.0" else None,
            "gpu": "RTX 4090",
        },
        {"model": GEMMA, "offline": True, "dtype": "float32", "disable_chunked_mm_input": True},
        {"model": GUARD, "enable_chunked_prefill": False, "max_model_len": 6000, "use_v1": True},
        {"model": GEMMA, "mm_processor_kwargs": PAN, "max_num_batched_tokens": 1300},
        {"model": GEMMA, "max_num_batched_tokens": 400, "max_model_len": 700},
        {"model": GEMMA, "content_format": "string", "interleave_mm_strings": vllm != "0.9.2"},
        {
            "model": GUARD,
            "content_format": "string",
            "mm_processor_kwargs": {"max_patches": 4},
            "max_num_batched_tokens": 600,
        },
        {
            "model": GUARD,
            "limit_mm_per_prompt": {"image": 2},
            "gpu": "L4",
            "max_num_batched_tokens": 2466,
        },
    ][: 4 if count < 100 else None]

    def size(rng):
        return rng.choice(
            [(64, 48), (1024, 1024), (1100, 260), (rng.randint(8, 900), rng.randint(8, 1200))]
        )

    for _ in range(count):
        deployment = {"gpu": "A100"} | rng.choice(deployments)
        marker = "<|image|>" if deployment["model"] == GUARD else MARKER
        if rng.random() < 0.25:
            request = generators.raw_prompt(rng, size, marker)
        else:
            request = {"messages": generators.chat(rng, size, marker)}
            if rng.random() < 0.2:
                at = rng.randrange(len(request["messages"]))
                request["messages"].insert(at, {"role": "developer", "content": "Be brief."})
            kwargs = {"max_patches": rng.choice([4, 25])} if deployment["model"] == GUARD else PAN
            options = {
                rng.choice(["max_tokens", "max_completion_tokens"]): rng.choice(
                    [20, 500, 4900, 5001]
                ),
                "mm_processor_kwargs": kwargs,
                "add_generation_prompt": False,
                "add_special_tokens": True,
            }
            request |= {name: value for name, value in options.items() if rng.random() < 0.2}
        yield on(request, vllm=vllm, **deployment | {"model": str(deployment["model"])})


def test_0_9_2_hangs_and_loses_local_attention():
    assets.real_vllm("0.9.2")
    translation = mmlab.diagnose(case("gemma3-translation"))
    square = mmlab.diagnose(case("guard4-square-image"), transformers="4.53.1")
    control = square.findings[0].passing
    runs = mmlab.verify_many(
        [translation, square, mmlab.diagnose(control.request, serve=control.deployment)]
    )
    assert [run.state for run in runs] == ["no local attention", "hang", "ok"]
    assert (runs[1].measured.budget, runs[1].measured.ranges[0].length) == (2448, 2467)
    assert_agreement(runs)


def test_0_9_2_hangs_on_a_video_until_it_gets_fewer_frames():
    assets.real_vllm("0.9.2")
    found = on(video_chat("480x270x64@2"), vllm="0.9.2", transformers="4.53.1", **VIDEO_HANG)
    cured = found.errors[0].passing
    runs = mmlab.verify_many([found, mmlab.diagnose(cured.request, serve=cured.deployment)])
    assert [run.outcome for run in runs] == ["hang", "ok"]
    assert_agreement(runs)


FIELDS = [
    *({"temperature": each} for each in (-1, 2, 3, "0.7", "hot")),
    *({"top_p": each} for each in (0, 1, 1.5)),
    *({"top_k": each} for each in (-2, -1, 0, 2.5)),
    *({"max_tokens": each} for each in (-1, 0)),
    *({"repetition_penalty": each} for each in (0, 3)),
    *({"tool_choice": each} for each in ("none", "auto", "required")),
    {"response_format": {"type": "json"}},
    {"min_p": 2, "presence_penalty": 3},
    {"frequency_penalty": -2.5},
    {"n": 0},
    {"n": 2, "temperature": 0},
    {"min_tokens": 50, "max_tokens": 5},
    {"stop": ["", "."]},
    {"tools": []},
    {"top_logprobs": 5},
    {"top_logprobs": 21, "logprobs": True},
    {"stream_options": {"include_usage": True}},
    {"continue_final_message": True},
]


@pytest.fixture(scope="module", params=["0.9.2", "0.36.0"])
def release(request):
    """At this scope, pytest runs all tests of one release before those of the next."""
    assets.real_vllm(request.param)
    return {"vllm": request.param, "transformers": "4.53.1" if request.param == "0.9.2" else None}


def test_of_two_rejections_the_calculation_gives_the_first(release):
    first = {"0.9.2": "alternate", "0.36.0": "max_tokens"}[release["vllm"]]
    request = {"messages": [{"role": "user", "content": "a"}] * 2, "max_tokens": 5001}
    run = mmlab.verify(request, serve="vllm serve gemma3 --max-model-len 700", **release)
    assert (run.agrees, first in run.measured.error) == (True, True)


def test_a_bodys_fields_are_refused_as_calculated_and_their_fix_passes(release):
    vllm, refused = release["vllm"], {"0.9.2": 23, "0.36.0": 24}[release["vllm"]]
    flags = {"model": GUARD, "gpu": "H100", "max_model_len": 5000, **release}
    bodies = [{"messages": [{"role": "user", "content": ["Hi"]}], **each} for each in FIELDS]
    if vllm != "0.9.2":  # which fails on this too, but with HTTP 500
        bodies.append(bodies[0] | {"temperature": 1, "response_format": {"type": "json_schema"}})
    raw = {"prompt": "<|image|>", "multi_modal_data": {"image": (64, 64)}}
    found = [on(body, **flags) for body in (*bodies, raw | {"top_p": 0}, raw | {"top_p": 0.5})]
    faults = [each.errors[0] for each in found if each.errors]
    assert [each.code for each in faults] == ["request-invalid"] * refused
    fixed = [mmlab.diagnose(f.passing.request, serve=f.passing.deployment) for f in faults]
    assert_agreement(mmlab.verify_many([*found, *fixed]))


# Each server with Gemma's real tokenizer takes 20 s to start. The example needs the "string" one.
@pytest.mark.parametrize("both_formats", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_newest_release_raises_the_newline_error_and_agrees_on_random_requests(
    gemma_folder, both_formats
):
    assets.real_vllm("0.36.0")
    example = mmlab.diagnose(case("gemma3-newline-merge"), model=gemma_folder)
    others = random_requests("0.36.0", 24, gemma_folder, gemma_folder if both_formats else GEMMA)
    runs = mmlab.verify_many([example, *others])
    assert runs[0].outcome == "error"
    assert runs[0].measured.error.startswith("Expected there to be 1 prompt placeholders")
    assert "Stand-ins written by mmlab: config." in runs[0].basis.assumptions
    assert_agreement(runs)


def test_the_newest_release_agrees_on_videos_and_tools(tmp_path):
    assets.real_vllm("0.36.0")
    rng, qwen_3 = random.Random(7), {"model": "qwen3-vl", "gpu": "H100", "max_model_len": 3000}
    rates = ["", "@jpeg", "@1.5", "@29.97", "@60"]
    sizes = [
        f"{rng.randint(20, 300)}x{rng.randint(20, 200)}x{rng.randint(2, 90)}{r}" for r in rates * 2
    ]
    results = [on(video_chat(size, "Look:", (64, 48), (40, 40, 2)), **qwen_3) for size in sizes]
    results.append(on(video_chat("64x64x4"), model="qwen3-vl", limit_mm_per_prompt={"video": 0}))
    results.append(on(video_chat("64x64x4"), model=GEMMA))
    results.append(on(video_chat("480x270x64@2"), **VIDEO_HANG))
    folder = write_tool_model(tmp_path)
    flags = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    results += [on(TOOL_CHAT, model=folder, other_flags=each) for each in (flags, {})]
    runs = mmlab.verify_many(results)
    assert [run.outcome for run in runs[-6:]] == ["ok", *["rejected"] * 3, "ok", "rejected"]
    assert "exceeds the pre-allocated encoder cache" in runs[-3].measured.error
    assert_agreement(runs)


# The real release's outcome for the faults that it notices.
NOTICED = {
    "too-many-images": "rejected",
    "context-overflow": "rejected",
    "encoder-rejected": "rejected",
    "request-kwargs-refused": "rejected",
    "template-refused": "rejected",
    "image-size-rejected": "rejected",
    "encoder-hang": "hang",
    "batch-too-small": "error",
    "dtype-refused": "error",
    "max-model-len-too-large": "error",
}


def test_each_fault_shows_on_the_real_release_and_its_fix_passes_there():
    assets.real_vllm("0.36.0")
    silent = ["token-drift", "marker-extra", "bos-missing", "bos-doubled", "image-truncated"]
    found = {code: diagnose_fault(code) for code in [*NOTICED, *silent]}
    fixes = [each.findings[0].passing for each in found.values()]
    fixed = [mmlab.diagnose(each.request, serve=each.deployment) for each in fixes]
    runs = mmlab.verify_many([*(found[code] for code in NOTICED), *fixed])
    assert dict(zip(NOTICED, (run.outcome for run in runs), strict=False)) == NOTICED
    for run in runs[len(NOTICED) :]:
        assert (run.state, run.equals_processor) == ("ok", True), mmlab.text(run)
    assert_agreement(runs)


def test_the_smallest_flag_and_the_nearest_sizes_are_the_real_edge():
    assets.real_vllm("0.36.0")
    flags = {
        "vllm": "0.36.0",
        "gpu": "A100",
        "max_num_batched_tokens": 1300,
        "mm_processor_kwargs": PAN,
    }
    fit = mmlab.budget((4000, 1000), GEMMA, **flags)
    least = fit.flags["max_num_batched_tokens"]
    tried = [
        mmlab.budget((4000, 1000), GEMMA, **flags | {"max_num_batched_tokens": n})
        for n in (least - 1, least)
    ]
    tried += [
        mmlab.budget(sizes, GEMMA, **flags) for sizes in (fit.nearest_sizes, fit.scaled_sizes)
    ]
    assert [run.outcome for run in mmlab.verify_many(tried)] == ["hang", "ok", "ok", "ok"]


def test_a_second_request_goes_to_the_same_processes_and_none_is_left():
    assets.real_vllm("0.36.0")

    def processes_after(*content):
        assert mmlab.verify([{"role": "user", "content": content}], model=GEMMA).agrees
        return {
            each.pid
            for each in psutil.Process().children(recursive=True)
            if "listener.py" in " ".join(each.cmdline())
        }

    first = processes_after("Look", (64, 64))
    assert first >= processes_after("Quite other words, and 猫", (300, 200)) != set()
    code = f"import mmlab, psutil; mmlab.verify({{'prompt': 'Hi'}}, model={GEMMA!r}); print(*(p.pid for p in psutil.Process().children(True)))"
    pids = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert len(pids) >= 3
    left = [psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid))]
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("name", EXAMPLES["release"])
def test_the_docstrings_example(name):
    assets.real_vllm("0.36.0")
    run_example(name)


@pytest.mark.parametrize("name", real_commands())
def test_every_json_key_is_kept(name, tmp_path, monkeypatch):
    assets.real_vllm("0.36.0")
    if name == "envs":  # adding up the sizes of the real cache takes long
        monkeypatch.setenv("MMLAB_CACHE", str(tmp_path))
        (cache_root() / "vllm-0.36.0").mkdir(parents=True)
    assert set(FIRST["json"][name]) <= set(json_keys(name, *real_commands()[name]))


def test_a_broken_environment_is_no_verdict(command, tmp_path, monkeypatch):
    monkeypatch.setenv("MMLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")
    status, message = command("verify", case("guard4-square-image"))
    assert (status, "Could not run" in message) == (2, True)
    assert command("envs")[1] == {"environments": []}


def test_bisect_confirms_in_four_runs_and_searches_when_surprised():
    calculated = ["ok"] * 2 + ["hang"] * 8 + ["ok"] * 30
    assert search(calculated, calculated.__getitem__) == ([1, 2, 9, 10], False)
    real = ["ok"] * 2 + ["hang"] * 21 + ["ok"] * 17
    tried, searched = search(calculated, real.__getitem__)
    assert searched
    assert {1, 2, 22, 23} <= set(tried)
    assert len(tried) < 13


@pytest.mark.slow
def test_bisect_finds_the_hangs_two_edges(command):
    status, answer = command("bisect", case("guard4-square-image"))
    assert [(edge["after"], edge["becomes"]) for edge in answer["edges"]] == [
        ("0.8.4", "hang"),
        ("0.10.1", "ok"),
    ]
    assert (status, len(answer["runs"])) == (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize("vllm", ["0.9.2", "0.16.0", "0.36.0"])
def test_500_random_requests(vllm):
    runs = mmlab.verify_many(random_requests(vllm, 500))
    assert_agreement(runs)
    assert {run.outcome for run in runs} >= {"ok", "error", "rejected"}


OLDER = {"Gemma 4": "0.20.0", "Qwen3-VL": "0.12.0", "Qwen3.5 and later": "0.20.0"}


@pytest.mark.slow
@pytest.mark.parametrize("newest", [False, True])
def test_every_family_on_two_releases(newest):
    requests = []
    for family in all_families()[2:]:
        vllm = "0.36.0" if newest else OLDER.get(family.title, "0.9.2")
        for model in family.examples():
            edge = 1540 if "mistral" in model else 900
            for size in [(640, 480), (edge, edge), (3000, 29), (20, 300), (4100, 20)]:
                messages = [{"role": "user", "content": ["Look", size]}]
                flags = {"max_model_len": min(20000, find_model(model).context_length)}
                flags |= {"max_num_batched_tokens": 2496} if size[0] < 4000 else {}
                requests.append(on(messages, model=model, vllm=vllm, gpu="A100", **flags))
    assert_agreement(mmlab.verify_many(requests))


def verify_command(flags, model=GEMMA, size=(64, 64), gpu="H100"):
    assets.real_vllm("0.36.0")
    request = [{"role": "user", "content": ["Look", size]}]
    return mmlab.verify(request, serve=f"vllm serve {model} {flags}", vllm="0.36.0", gpu=gpu)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--gpu-memory-utilization 90", "less than or equal to 1"),
        ("-tp 3", "must be divisible by tensor parallel size"),
        ("--quantization bitsandbytes", "Unknown quantization method"),
        ("--enable-prefill-hold --prefill-schedule-interval 2", "cannot be combined"),  # no rule
    ],
)
def test_the_real_release_gets_the_flags_and_refuses_them(flags, error):
    run = verify_command(flags)
    assert (run.status, run.outcome, run.withheld) == ("fault", "error", ())
    assert error in run.measured.error


def test_the_headline_names_the_withheld_flags_and_only_some_withhold_the_tick():
    flags = "-tp 2 -pp 2 --watermark 0.1 --host 0.0.0.0 --api-key made-up"
    run = verify_command(flags)
    assert (run.status, run.withheld) == ("no fault found", ("--api-key", "--host"))
    assert "--host" in run.summary
    assert run.kv_cache.utilization == run.calculated_kv_cache.utilization == 1
    assert run.kv_cache.needed == pytest.approx(run.calculated_kv_cache.needed, abs=2**20)
    run = verify_command(f"{flags} --middleware my.timing")
    assert (run.status, "--middleware" in run.findings[0].message) == ("not checked", True)


def test_a_refusal_that_comes_after_the_front_end_is_not_lost():
    assert verify_command("--block-size 24").errors[0].code == "flag-refused"
    run = verify_command("--num-gpu-blocks-override 4")
    assert (run.errors[0].code, run.errors[0].how) == ("kv-cache-too-small", "real vLLM")


def test_a_size_in_the_image_limit_makes_the_real_release_reject_a_photo():
    limit = """--limit-mm-per-prompt '{"image": {"count": 1, "width": 512, "height": 512}}'"""
    run = verify_command(f"--max-model-len 8192 {limit}", GUARD, (1024, 1024), "A100")
    assert (run.outcome, run.measured.budget, run.agrees) == ("rejected", 2048, True)


@pytest.mark.slow
def test_the_patch_gives_the_processors_ids_for_every_layout(gemma_folder, processors):
    import PIL.Image

    assets.real_vllm("0.36.0")
    requests = [layout_request(MARKER, at, n) for at in PLACES for n in (0, 1, 2, 3, 30, 33)]
    crops = {"multi_modal_data": {"image": [(900, 300), (64, 64)]}, "mm_processor_kwargs": PAN}
    requests.append(read_request({"prompt": f"See: {MARKER}\n{MARKER}\nok", **crops}))
    runs = mmlab.verify_many(requests, model=gemma_folder, vllm="0.36.0", fix="complete")
    for run in runs:
        images = [PIL.Image.new("RGB", image.size) for image in run.request.images]
        kwargs = run.request.option("mm_processor_kwargs")
        quick = {"size": {"height": 8, "width": 8}}  # this changes no id
        real = processors["gemma3"](text=run.request.prompt, images=images, **kwargs, **quick)
        ids, ranges = run.measured.ids, run.measured.ranges
        assert list(ids) == list(real["input_ids"][0])
        assert len(ranges) == len(images)
        covered = sum(ids[each.offset :][: each.length].count(262144) for each in ranges)
        assert covered == ids.count(262144)
    assert_agreement(runs)


@pytest.mark.slow
@pytest.mark.parametrize("vllm", record_commands.RANDOM_RELEASES)
def test_300_random_commands_get_their_recorded_verdicts(vllm):
    assets.real_vllm(vllm)
    recorded = record_commands.read_rows(record_commands.RANDOM)
    refused = {row["command"]: bool(row["error"]) for row in recorded if row["vllm"] == vllm}
    for row in record_commands.random_rows(vllm, "recorded", only_listed=False):
        assert bool(row["error"]) == refused[row["command"]], row

import ast
import json
import os
import random
import zipfile
from pathlib import Path

import nbformat
import PIL.Image
import pytest

import mmlab
from mmlab.core.result import CaseResult, as_recorded
from mmlab.core.storage import to_plain
from mmlab.reports.report import ENDINGS

TOKEN = "hf_" + "a1B2" * 9
HOSTILE = "```\n</pre><script>alert(1)</script> @everyone '''\"\"\" {x}"


def diagnosis(name):
    return mmlab.diagnose(mmlab.sample(f"{name}.json"))


def files(made):
    return {ending: made.to_bytes(ending).decode() for ending in ENDINGS if ending != ".zip"}


def holds(now, stored):
    """Every stored value is still there; later releases may add fields."""
    if isinstance(stored, dict):
        return all(holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(now, stored, strict=True))
    return now == stored or (stored, now) == ("measured", "recorded")


@pytest.fixture(scope="module")
def results():
    return [
        diagnosis("guard4-square-image"),
        diagnosis("gemma3-newline-merge").trace,
        mmlab.newline_grid("gemma3", max_newlines=1),
        mmlab.cost((9, 9), "gemma4"),
        mmlab.budget_map("guard4", points=9),
        mmlab.worst_case("guard4", vllm="0.9.2"),
        mmlab.compare(["gemma3", "smolvlm"]),
        mmlab.scan(mmlab.sample("house.png"), "guard4", vllm="0.9.2"),
        mmlab.outputs(mmlab.sample("outputs.jsonl")),
        mmlab.open_sweep(Path(__file__).parents[1] / "formats" / "sweep-1.json"),
    ]


@pytest.mark.parametrize("ending", [".json", ".ipynb", ".zip"])
def test_results_come_back_whole(results, tmp_path, ending):
    made = mmlab.report(results, keep_images=True)
    opened = mmlab.open_report(made.save(tmp_path / f"bug{ending}"))
    assert to_plain(opened.results) == to_plain(as_recorded(made.results))
    assert [mmlab.text(each) for each in opened.results] == [
        mmlab.text(each) for each in made.results
    ]
    assert opened.results[0].request.images[0].data == results[0].request.images[0].data


def test_a_stored_report_of_format_1_opens_whole():
    path = Path(__file__).parents[1] / "formats" / "report-1.json"
    results, stored = mmlab.open_report(path).results, json.loads(path.read_text())["results"]
    assert len({type(each) for each in results}) == 18
    found, real = results[:2]
    assert (found.codes[0], real.outcome, real.basis.how) == ("encoder-hang", "hang", "recorded")
    for result, entry in zip(results, stored, strict=True):
        assert holds(to_plain(result), entry["value"])
        assert mmlab.html(result)
    with pytest.raises(mmlab.MmlabError, match="Upgrade mmlab"):
        mmlab.open_report({"format": "mmlab-report", "version": 99})


def test_a_stored_report_of_format_2_opens_whole():
    path = Path(__file__).parents[1] / "formats" / "report-2.json"
    opened, stored = mmlab.open_report(path), json.loads(path.read_text())
    assert holds(json.loads(opened.to_bytes(".json")), stored | {"version": 3})
    assert opened.results[0].request.images[0].pixels().size == (1100, 1100)
    assert b'"max_num_batched_tokens": 2467' in opened.to_bytes(".py")


def test_a_stored_report_of_format_3_opens_whole():
    path = Path(__file__).parents[1] / "formats" / "report-3.json"
    opened, stored = mmlab.open_report(path), json.loads(path.read_text())
    assert holds(json.loads(opened.to_bytes(".json"))["results"], stored["results"])
    assert [result.errors[0].code for result in opened.results[:2]] == [
        "encoder-hang",
        "newline-merge",
    ]


def test_a_failure_stored_without_findings_still_opens_as_one():
    path = Path(__file__).parents[1] / "formats" / "report-1.json"
    results = [r for r in mmlab.open_report(path).results if isinstance(r, CaseResult)]
    codes = {type(result).__name__: [f.code for f in result.findings[:1]] for result in results}
    assert codes == {
        **dict.fromkeys(("Diagnosis", "Verification", "Fit", "Scan"), ["encoder-hang"]),  # noqa: RUF024
        "Trace": ["newline-merge"],
        "BudgetMap": [],
        "WorstCase": [],
    }


def test_a_stored_real_run_gets_its_own_cause_and_not_its_error_messages():
    path = Path(__file__).parents[1] / "formats" / "runs-2.json"
    released, patched = mmlab.open_report(path).results
    assert ([error.code for error in released.errors], patched.errors) == (["newline-merge"], ())


def test_the_fields_that_format_3_dropped_become_findings():
    sizes = mmlab.budget_map("gemma3", points=3, max_num_batched_tokens=64, vllm="0.9.2")
    memory = mmlab.memory("gemma3", gpu="A100", dtype="float16", vllm="0.35.0")
    document = json.loads(mmlab.report(sizes, memory).to_bytes(".json")) | {"version": 2}
    stored_sizes, stored_memory = (entry["value"] for entry in document["results"])
    stored_sizes["start_failure"] = stored_sizes.pop("findings")[0]["message"]
    stored_memory["other_fault"] = stored_memory.pop("findings")[0]
    for opened, original in zip(mmlab.open_report(document).results, (sizes, memory), strict=True):
        assert opened.errors[0].code == original.errors[0].code
        assert opened.errors[0].message == original.errors[0].message


def test_a_report_of_format_1_gives_todays_forms():
    opened = mmlab.open_report(Path(__file__).parents[1] / "formats" / "report-1.json")
    assert b"**Observed, with no GPU or weights:**" in opened.to_bytes(".md")
    assert all(b"encoder-hang" in opened.to_bytes(ending) for ending in (".py", "_no_gpu.py"))
    assert mmlab.open_report(json.loads(opened.to_bytes(".json"))).results[0] == opened.results[0]


def test_nothing_private_is_in_any_file(gemma_folder, tmp_path):
    PIL.Image.effect_noise((64, 64), 50).save(tmp_path / "passport.png")
    link = {
        "type": "image_url",
        "image_url": {"url": "https://bob:hunter2@example.com/a.png?sig=s3cr3t"},
    }
    text = f"My token is {TOKEN} in /home/alice/keys"
    found = mmlab.diagnose(
        {
            "messages": [{"role": "user", "content": [text, tmp_path / "passport.png", link]}],
            "user": "alice",
            "api_key": "k3y-k3y",
        },
        serve=f"HF_TOKEN={TOKEN} vllm serve {gemma_folder} --api-key k3y-k3y --download-dir /home/alice/m --chat-template-content-format string",
        log="RuntimeError: failed with Authorization: Bearer k3y-k3y at /Users/alice/x.py\n",
    )
    made = mmlab.report(found, keep_text=True)
    for ending, content in files(made).items():
        for secret in (
            TOKEN,
            "hunter2",
            "s3cr3t",
            "alice",
            "k3y-k3y",
            "passport",
            f"{Path.home()}/",
        ):
            assert secret not in content, (ending, secret)
    trace = made.results[0].trace
    assert "a1B2" not in "".join(trace.pieces[token] for token in trace.ids)
    assert not any(image.has_pixels for image in made.results[0].request.images)


@pytest.mark.parametrize("as_ids", [False, True])
def test_neutral_text_has_the_real_tokenizers_length_and_none_of_its_ids(gemma_folder, as_ids):
    text = "Zorbabank's Q3: 密码 is 4821, ok?\n\nSee (below).\n"
    request = [{"role": "user", "content": [text, (64, 64), " Zorbabank!"]}]
    trace = mmlab.tokens(request, gemma_folder)
    if as_ids:
        trace = mmlab.tokens(
            {"prompt_token_ids": list(trace.prompt_ids)}, gemma_folder, images=(64, 64)
        )
    published = mmlab.report(trace).results[0]
    assert (published.total, published.cause) == (trace.total, trace.cause)
    assert published.ranges == trace.ranges
    pieces = {piece.strip() for piece in published.pieces.values() if "<" not in piece}
    assert pieces == {"", "user", "model", "word"}


def test_users_text_stays_text_and_markdown_fits_github():
    content = [HOSTILE, (9, 9), *[f"{HOSTILE} {'long ' * 300}"] * 12]
    found = mmlab.diagnose(
        [{"role": "user", "content": content}],
        serve="vllm serve gemma3 --chat-template-content-format string",
    )
    long = mmlab.report(found, [found.trace] * 30, keep_text=True).to_bytes(".md").decode()
    assert len(long) < 65_536
    assert "did not fit" in long
    written = files(mmlab.report(found, title=HOSTILE, keep_text=True))
    assert "<script" not in written[".html"]
    assert "<script" not in written[".md"].splitlines()[0]
    values = [
        node.value for node in ast.walk(ast.parse(written[".py"])) if isinstance(node, ast.Constant)
    ]
    assert HOSTILE in values
    nbformat.validate(nbformat.reads(written[".ipynb"], 4))


def test_shrink_keeps_the_finding_and_drops_the_text():
    turns = [
        {"role": "user", "content": "Our merger with Acme"},
        {"role": "assistant", "content": "Noted, Acme."},
        {"role": "user", "content": ["Acme's plan", (640, 480), "and", (4000, 4000)]},
    ]
    found = mmlab.diagnose(turns, model="guard4", vllm="0.9.2", gpu="A100")
    made = mmlab.report(found, shrink=True)
    small = made.results[0]
    assert small.codes[0] == "encoder-hang"
    assert [part.text for part in small.request.parts] == ["word", ""]  # Guard needs some text
    assert small.request.images[0].width < 1200
    assert not any("Acme" in content for content in files(made).values())


def test_a_kept_image_is_stored_once_and_a_large_file_is_announced(tmp_path, monkeypatch):
    photo = tmp_path / "photo.png"
    PIL.Image.frombytes("RGB", (1100, 1100), random.Random(0).randbytes(3 * 1100**2)).save(photo)
    request = [{"role": "user", "content": ["Is this ok?", photo]}]
    found = mmlab.diagnose(request, model="guard4", vllm="0.9.2", gpu="A100")
    made, size = mmlab.report(found, found.fit, keep_images=True), photo.stat().st_size
    assert size < len(made.to_bytes(".json")) < 1.5 * size
    with zipfile.ZipFile(made.save(tmp_path / "bug.zip")) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith(".png"))
        assert sum(each.file_size > size / 2 for each in archive.infolist()) == 1
        assert name in archive.read("report.py").decode()
        archive.extractall(tmp_path / "unpacked")
    opened = mmlab.open_report(tmp_path / "unpacked" / "report.json")
    assert opened.results[1].images[0].data == photo.read_bytes()
    (tmp_path / "unpacked" / name).unlink()
    with pytest.raises(mmlab.MmlabError, match="lacks its image"):
        mmlab.open_report(tmp_path / "unpacked" / "report.json")
    monkeypatch.setattr("mmlab.reports.report._GITHUB_BYTES", size)
    with pytest.warns(UserWarning, match="GitHub takes"):
        made.to_bytes(".json")


def test_a_report_from_a_stranger_cannot_point_at_a_file_here():
    document = json.loads(mmlab.report(diagnosis("guard4-square-image")).to_bytes(".json"))
    part = document["results"][0]["value"]["request"]["messages"][0]["parts"][1]
    part["image"]["path"] = str(mmlab.sample("house.png"))
    with pytest.raises(mmlab.MmlabError, match="damaged"):
        mmlab.open_report(document)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "bug.md").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left")))
    with pytest.raises(mmlab.MmlabError, match="No space"):
        mmlab.report(diagnosis("gemma3-translation")).save(tmp_path / "bug.md")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("bug.md", "old")]


def test_the_command_writes_a_zip_of_everything(command, tmp_path):
    case = mmlab.sample("gemma3-newline-merge.json")
    assert command("diagnose", case, "--report", tmp_path / "bug.ZIP")[0] == 1
    with zipfile.ZipFile(tmp_path / "bug.ZIP") as archive:
        assert {Path(name).suffix for name in archive.namelist()} == set(ENDINGS) - {".zip"}
        assert json.loads(archive.read("report.json"))["version"] == 3
    assert command("diagnose", case, "--report", tmp_path / "bug.pdf")[0] == 2

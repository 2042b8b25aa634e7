"""`scan --from`, rows' ids, and sizes for images that are only URLs."""

import csv
import functools
import http.server
import json
import threading

import PIL.Image
import pytest

import mmlab
from mmlab.core.releases import NEWEST
from tests.support.figures import flaws

GUARD = "vllm serve meta-llama/Llama-Guard-4-12B --max-model-len 16384"
OLD_SPELLING = f"{GUARD} --limit-mm-per-prompt image=4"
QWEN = "vllm serve Qwen/Qwen2.5-VL-7B-Instruct"
TRAFFIC = mmlab.sample("traffic.jsonl")
SCHEMA = {"type": "object"}


def row(*urls, kind="image_url", **fields):
    media = [{"type": kind, kind: {"url": url}} for url in urls]
    content = [{"type": "text", "text": "Look"}, *media]
    return {"messages": [{"role": "user", "content": content}], **fields}


@pytest.fixture
def rows(tmp_path):
    def write(*bodies):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        return tmp_path / "rows.jsonl"

    return write


def summary(scan):
    return [(change.kind, change.code, change.count) for change in scan.changes]


def ids_of_lines_with(words):
    lines = TRAFFIC.read_text().splitlines()
    return [json.loads(line)["custom_id"] for line in lines if words in line]


def test_an_upgrade_names_each_cause_once_with_its_rows(command, tmp_path):
    options = ("--serve", OLD_SPELLING, "--gpu", "L40S", "--csv", tmp_path / "out.csv")
    status, answer = command("scan", TRAFFIC, "--from", "0.9.2", "--vllm", NEWEST.name, *options)
    changes = {change["code"]: change for change in answer["changes"]}
    assert (status, len(changes)) == (1, len(answer["changes"]))
    assert changes["flag-refused"]["count"] == 200
    assert """--limit-mm-per-prompt '{"image": 4}'""" in changes["flag-refused"]["fix"]
    for code, kind, name, words in (
        ("field-ignored", "new fault", "guided_json", "guided_json"),
        ("image-rotation", "changed", "EXIF rotation", "data:image"),
        ("encoder-hang", "fixed", "1024×1024", "1024x1024"),
    ):
        change, expected = changes[code], ids_of_lines_with(words)
        assert (change["kind"], change["rows"], change["count"]) == (kind, expected, len(expected))
        assert name in change["message"]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rotated = [r["name"] for r in csv.DictReader(file) if "image-rotation" in r["changes"]]
    assert rotated == changes["image-rotation"]["rows"]


def test_only_a_new_fault_fails_the_gate(command, rows):
    def status(*bodies, serve=GUARD):
        return command("scan", rows(*bodies), "--serve", serve, "--from", "0.9.2")[0]

    always_wrong = [row(temperature=-1), row(max_tokens=10**6), row(max_new_tokens=9), "no request"]
    assert status(row("1024x1024"), row("https://example.invalid/a.jpg"), *always_wrong) == 0
    assert status(row(), serve=f"{GUARD} --no-such-flag") == 0
    assert status(row(temperature=3)) == 1
    assert status(row(guided_json=SCHEMA, max_new_tokens=9)) == 1
    assert status(row(), serve=OLD_SPELLING) == 1
    assert status("no request") == 2


def test_two_fields_are_two_causes_and_many_sizes_are_one(rows):
    fields = [row(guided_json=SCHEMA), row(guided_json=SCHEMA, top_p=0.5), row(guided_regex="a")]
    photos = [row(*[f"{8000 + step}x6000"] * 4) for step in range(5)]
    scan = mmlab.scan(rows(*fields, *photos), "gemma3-4b", from_vllm="0.11.0", vllm="0.35.0")
    assert summary(scan) == [
        ("new fault", "media-too-large", 5),
        ("new fault", "field-ignored", 2),
        ("new fault", "field-ignored", 1),
        ("changed", "image-mask", 5),
    ]


def test_a_rejection_is_one_cause_whatever_the_value_and_is_not_new_if_it_was_there(rows):
    hot, own_template = [row(temperature=t) for t in (3, 4.5, "5")], row(chat_template="{{ 1 }}")
    scan = mmlab.scan(rows(*hot, own_template), "gemma3-4b", from_vllm="0.16.0", vllm="0.35.0")
    assert summary(scan) == [("new fault", "request-invalid", 3)]


def test_each_removed_flag_is_a_cause_with_its_own_fix(rows):
    serve = f"{QWEN} --disable-log-requests --swap-space 4"
    scan = mmlab.scan(rows(row()), serve=serve, from_vllm="0.9.2")
    fixes = [change.fix for change in scan.new_faults]
    assert fixes == ["Leave out --disable-log-requests.", "Leave out --swap-space."]


def test_a_hang_that_becomes_a_rejection_is_no_new_fault(rows):
    serve = f"""{QWEN} --max-num-batched-tokens 1707 --limit-mm-per-prompt '{{"video": 0}}' """
    serve += """--mm-processor-kwargs '{"min_pixels": 1003520, "max_pixels": 1003520}'"""
    scan = mmlab.scan(rows(row("710x5")), serve=serve, from_vllm="0.15.0", vllm="0.35.0")
    assert summary(scan) == [("changed", "encoder-rejected", 1)]


def test_another_token_count_is_the_one_that_cost_gives(rows):
    video, releases = "640x360x900@30", ("0.22.0", "0.29.0")
    source = rows(row(video, kind="video_url"), row("640x480"))
    scan = mmlab.scan(source, serve=QWEN, from_vllm=releases[0], vllm=releases[1])
    (change,) = scan.changes
    old, new = (mmlab.cost(video, "qwen2.5-vl", vllm=vllm).videos[0].length for vllm in releases)
    assert (change.code, change.rows) == ("token-count", ("line 1",))
    assert change.message.values["new"] - change.message.values["old"] == new - old


def test_less_kv_cache_is_what_memory_gives(rows):
    releases = ("0.35.0", "0.9.2")
    scan = mmlab.scan(rows(row()), serve=GUARD, gpu="L40S", from_vllm=releases[0], vllm=releases[1])
    (change,) = scan.changes
    old, new = (mmlab.memory(serve=GUARD, gpu="L40S", vllm=vllm).concurrency for vllm in releases)
    assert f"from {old:.1f} to {new:.1f} requests" in change.message
    assert (new < old, "raise --gpu-memory-utilization" in change.fix) == (True, True)


def test_a_folders_rotated_photos_change(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("L", (700, 300)).save(tmp_path / "portrait.jpg", exif=exif)
    PIL.Image.new("L", (700, 300)).save(tmp_path / "plain.jpg")
    scan = mmlab.scan(tmp_path, "guard4", from_vllm="0.23.0", vllm="0.24.0")
    assert [(c.code, c.rows) for c in scan.changes] == [("image-rotation", ("portrait.jpg",))]


def test_the_release_in_the_command_is_upgraded_to_the_newest(rows):
    serve = (
        "docker run --gpus all -p 8000:8000 vllm/vllm-openai:v0.9.2 --model google/gemma-3-4b-it"
    )
    assert mmlab.scan(rows(row()), serve=serve, from_vllm="0.9.2").deployment.vllm == NEWEST.name
    same = mmlab.scan(rows(row("64x64")), serve=serve, from_vllm="v0.9.2", vllm="0.9.2")
    assert (same.changes, "no change" in same.summary) == ((), True)
    with pytest.raises(mmlab.MmlabError, match="upgrade from"):
        mmlab.scan(rows(row()), serve=serve, from_vllm="")


def test_the_figure_and_a_report_hold_the_changes_but_no_row_id(rows, tmp_path):
    source = rows(row(guided_json=SCHEMA, request_id="order-of-ms-okafor"), row("1024x1024"))
    scan = mmlab.scan(source, serve=OLD_SPELLING, gpu="L40S", from_vllm="0.9.2")
    assert "order-of-ms-okafor" in mmlab.text(scan)
    assert flaws(mmlab.plot(scan, "changes")) == []
    mmlab.report(scan).save(tmp_path / "report.json")
    assert "okafor" not in (tmp_path / "report.json").read_text()
    (stored,) = mmlab.open_report(tmp_path / "report.json").results
    assert (summary(stored), stored.answer) == (summary(scan), scan.answer)
    assert "guided_json" in mmlab.text(stored)


def test_a_row_keeps_its_id_wherever_it_stands(rows):
    source = rows(
        row(request_id="a"),
        row(custom_id="b"),
        {"id": 0, "request": row()},
        {"body": row(request_id="d")},
        {"request_id": "e", "messages": 3},
        row(),
    )
    scan = mmlab.scan(source, "gemma3-4b")
    assert [item.name for item in scan.items] == ["a", "b", "0", "d", "e", "line 6"]
    assert scan.counts == {"ok": 5, "unreadable": 1}


def test_urls_alone_are_no_fault_and_their_cause_is_printed_once(command, rows):
    source = rows(*(row(f"https://example.invalid/{number}.jpg") for number in range(30)))
    status, answer = command("scan", source, "--model", "gemma3-4b")
    assert (status, answer["counts"]) == (0, {"not-checked": 30})
    text = mmlab.text(mmlab.scan(source, "gemma3-4b"))
    assert text.count("only a URL") == 2  # in the headline, and beside the rows
    assert "line 5 and 25 more" in text


@pytest.mark.parametrize(
    "table",
    [
        "bytes,url,width,height\n9,https://example.invalid/a.jpg?x=1;y,1024.0,1024\n",
        "\ufeffURL\tSize\r\n\r\nhttps://example.invalid/a.jpg?x=1;y\t1024x1024\r\n",
        '"https://example.invalid/a.jpg?x=1;y"; 1024; 1024',
    ],
)
def test_sizes_come_from_a_table_and_then_from_one_for_all(command, rows, tmp_path, table):
    (tmp_path / "sizes.CSV").write_bytes(table.encode())
    source = rows(row("https://example.invalid/a.jpg?x=1;y"), row("https://example.invalid/b.jpg"))
    scan = ("scan", source, "--serve", GUARD, "--vllm", "0.9.2", "--sizes", tmp_path / "sizes.CSV")
    assert command(*scan)[1]["counts"] == {"encoder-hang": 1, "not-checked": 1}
    _, answer = command(*scan, "--image", "640x480")
    assert answer["counts"] == {"encoder-hang": 1, "ok": 1}
    assert "assumed to be 640×480" in " ".join(answer["basis"]["assumptions"])


@pytest.mark.parametrize(
    "arguments", [{"sizes": {"https://a.invalid/a": "big"}}, {"sizes": 3}, {"images": ["9x9"] * 2}]
)
def test_bad_sizes_are_refused(rows, arguments):
    with pytest.raises(mmlab.MmlabError, match="size"):
        mmlab.scan(rows(row()), "guard4", **arguments)


def test_urls_are_fetched_only_on_request_and_a_failure_loses_no_row(rows, tmp_path):
    PIL.Image.new("1", (1024, 1024)).save(tmp_path / "square.png")
    paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            paths.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        source = rows(*[row(f"{base}/square.png")] * 100, row(f"{base}/gone.png"))
        try:
            without = mmlab.scan(source, "guard4", vllm="0.9.2")
            assert (without.counts, paths) == ({"not-checked": 101}, [])
            scan = mmlab.scan(source, "guard4", vllm="0.9.2", fetch=True)
        finally:
            server.shutdown()
    assert scan.counts == {"encoder-hang": 100, "not-checked": 1}
    assert "HTTP 404" in mmlab.text(scan)
    assert len(paths) <= 9  # only the first downloads overlap

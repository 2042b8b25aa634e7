import csv
import json

import PIL.Image

import mmlab

DEPLOYMENT = ("--model", "guard4", "--vllm", "0.9.2", "--gpu", "A100")


def test_a_folder_with_bad_files_and_a_formula_for_a_name(command, tmp_path):
    folder = tmp_path / "photos"
    (folder / "sub").mkdir(parents=True)
    PIL.Image.new("1", (1024, 1024)).save(folder / "=cmd().PNG")
    PIL.Image.new("L", (640, 480)).save(folder / "sub" / "fine.jpg")
    (folder / "broken.jpg").write_text("no image")
    (folder / "notes.txt").write_text("not scanned")
    status, answer = command(
        "scan", folder, *DEPLOYMENT, "--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.png"
    )
    assert (status, answer["counts"]) == (1, {"ok": 1, "encoder-hang": 1, "unreadable": 1})
    assert answer["flags"] == {"max_num_batched_tokens": 2467}
    assert (answer["tiles"], answer["percentiles"]["100"]) == ({"4": 1, "16": 1}, 2467)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rows = {row["name"]: row["outcome"] for row in csv.DictReader(file)}
    assert rows == {"'=cmd().PNG": "hang", "sub/fine.jpg": "ok", "broken.jpg": "unreadable"}
    assert PIL.Image.open(tmp_path / "out.png").width == 900


def test_a_scan_says_which_files_it_skipped(tmp_path):
    PIL.Image.new("L", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("a.png,cat")
    assert "Skipped 1 file" in mmlab.text(mmlab.scan(tmp_path, "guard4"))
    assert "labels.csv" in mmlab.text(mmlab.scan(tmp_path, "guard4"))


def test_only_headers_are_read(tmp_path):
    PIL.Image.effect_noise((1024, 1024), 9).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    assert mmlab.scan(tmp_path, "guard4").histogram == {2467: 1}


def test_a_batch_file_and_the_flags_that_admit_all_of_it(tmp_path):
    def line(name, *content):
        body = {"model": "guard4", "messages": [{"role": "user", "content": list(content)}]}
        return json.dumps({"custom_id": name, "method": "POST", "body": body})

    square = {"type": "image_url", "image_url": {"url": "1024x1024"}}
    lines = [
        line("a", "Hi"),
        line("b", "Look", square),
        "{oops",
        "",
        line("c", "Look", square, square),
        line("d", {"type": "video_url"}),
    ]
    (tmp_path / "batch.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    found = mmlab.scan(
        tmp_path / "batch.jsonl", serve="--max-model-len 4096", vllm="0.9.2", gpu="L40S"
    )
    assert [(each.name, each.code) for each in found.problems] == [
        ("b", "encoder-hang"),
        ("line 3", "unreadable"),
        ("c", "context-overflow"),
        ("d", "modality-unsupported"),
    ]
    again = mmlab.scan(tmp_path / "batch.jsonl", serve=found.flags, vllm="0.9.2", gpu="L40S")
    assert again.counts == {"ok": 3, "unreadable": 1, "modality-unsupported": 1}

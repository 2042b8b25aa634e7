"""Ordinary, messy input reads the same as clean input; past the limits it is refused."""

import io
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image
import pytest

import mmlab
from mmlab.core import limits
from mmlab.core.deployment import Deployment
from mmlab.read.case import read_case
from mmlab.read.dataset import read_dataset
from mmlab.read.images import read_image, why_undecodable
from mmlab.read.pasted import read_deployment

FLAGS = """--max-model-len 8000 --mm-processor-kwargs '{"max_patches": 4}' --dtype half"""
CLEAN = Deployment(
    "org/m", max_model_len=8000, mm_processor_kwargs={"max_patches": 4}, dtype="half"
)
COMMANDS = [
    f"vllm serve org/m {FLAGS}",
    f"$ CUDA_VISIBLE_DEVICES=0,1 HF_TOKEN=hf_x nohup vllm serve org/m {FLAGS} > log 2>&1 &",
    "vllm serve org/m \\\r\n  --max_model_len=8k \\ \r\n  --mm-processor-kwargs.max_patches 4 \\\n --dtype=half",
    '```bash\n# my server\nvllm serve org/m\n  --max-model-len 8k\n  --mm-processor-kwargs {"max_patches": 4}\n  --dtype half\n```',
    "vllm serve org/m —max-model-len 8000 --mm-processor-kwargs ‘{“max_patches”: 4}’ --dtype “half”",
    f"python3 -m vllm.entrypoints.openai.api_server --model org/m {FLAGS} --api-key secret",
    f"vllm serve --enforce-eager org/m {FLAGS}",
    f"docker run --gpus all --name vllm -p 8000:8000 -e A=1 vllm/vllm-openai:latest --model org/m {FLAGS}",
    f'M=org/m\nvllm serve "$M" {FLAGS}',
    """["--model", "org/m", "--max-model-len", "8000", "--mm-processor-kwargs", "{\\"max_patches\\": 4}", "--dtype=half"]""",
    "args:\n  - --model=org/m\n  - --max-model-len\n  - 8000\n  - --mm-processor-kwargs\n  - '{\"max_patches\": 4}'\n  - --dtype half",
    f'spec:\n  containers:\n  - name: a\n    command: ["/bin/sh", "-c"]\n    args:\n    - >\n      vllm serve org/m {FLAGS}\n',
    "model: org/m\nmax-model-len: 8k\ndtype: half\nmm_processor_kwargs:\n  max_patches: 4\n",
    'llm = LLM("org/m", max_model_len=8000, dtype="half", mm_processor_kwargs={"max_patches": 4}, seed=x)',
]


@pytest.mark.parametrize("text", COMMANDS)
def test_commands_as_people_paste_them(text):
    read = read_deployment(text)
    assert replace(read, other_flags={}, offline=False) == CLEAN
    assert "secret" not in repr(read)


def test_what_else_a_command_tells():
    read = read_deployment(
        "docker run -e VLLM_USE_V1=0 vllm/vllm-openai:v0.10.0 m --max-model-len 8K -tp 2"
    )
    assert (read.vllm, read.use_v1, read.max_model_len) == ("0.10.0", False, 8192)
    assert read_deployment(read.command()) == replace(read, vllm=None)


BODY = {"model": "m", "messages": [{"role": "user", "content": "It's “café” $5\n"}]}
TEXT = json.dumps(BODY, ensure_ascii=False, indent=1)
QUOTED = TEXT.replace("'", "'\\''")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        f"\r\n\r\n{TEXT}\n\n".replace("\n", "\r\n").encode(),
        f"```json\n{TEXT}\n```".encode(),
        f"body = {BODY!r}".encode(),
        f"// saved from the client\n{TEXT[:-2]},\n}}".encode(),
        f"client.chat.completions.create(model='m', messages={BODY['messages']!r})".encode(),
        f"curl http://localhost:8000/v1/chat/completions \\\n -H 'A: b' \\\n -d '{QUOTED}'".encode(),
        f"curl localhost -d @- <<'EOF'\n{TEXT}\nEOF".encode(),
    ],
)
def test_requests_as_people_save_them(tmp_path, data):
    (tmp_path / "request").write_bytes(data)
    assert read_case(tmp_path / "request").request == read_case(BODY).request


def test_json_with_a_trailing_comma_keeps_its_words():
    request = read_case('{"prompt": "true", "stream": true, "stop": null,}').request
    assert (request.prompt, request.options) == ("true", {"stream": True, "stop": None})


def test_pasted_code_is_never_run(tmp_path):
    for given in (
        {"request": f"[open({str(tmp_path / 'ran')!r}, 'w')]"},
        {"serve": f"model: !!python/object/apply:os.mkdir ['{tmp_path}/ran']"},
    ):
        with pytest.raises(mmlab.MmlabError):
            mmlab.diagnose(**given)
    mmlab.diagnose(serve=f'vllm serve gemma3 --note "$(touch {tmp_path}/ran)"')
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", [["4000×3000"], ["4000 X 3000"], ["4000", "x", "3000"]])
def test_sizes_and_names_in_any_spelling(command, words):
    assert command("cost", "META-LLAMA/llama-guard-4-12b", *words) == command(
        "cost", "guard4", "4000x3000"
    )


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.JPG", "CMYK", {}),
        ("a.png", "P", {"transparency": 0}),
        ("a.PNG", "RGBA", {}),
        ("a.png", "I;16", {}),
        ("a.webp", "RGB", {}),
        ("a.gif", "P", {"save_all": True, "append_images": [PIL.Image.new("P", (700, 300), 9)]}),
    ],
)
def test_images_of_every_kind(tmp_path, name, mode, options):
    PIL.Image.new(mode, (700, 300)).save(tmp_path / name, **options)
    assert mmlab.cost(tmp_path / name, "guard4").images[0].grid == (1, 3)
    picture = read_image(tmp_path / name).pixels()
    assert (picture.mode, picture.size) == ("RGB", (700, 300))


def test_exif_rotation_counts_from_the_release_that_applies_it(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGB", (700, 300)).save(tmp_path / "a.jpg", exif=exif)
    grids = [
        mmlab.cost(tmp_path / "a.jpg", "guard4", vllm=v).images[0].grid
        for v in ("0.23.0", "0.24.0")
    ]
    assert grids == [(1, 3), (3, 1)]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mmlab.diagnose("[" * 100_000), "nests deeper"),
        (lambda: mmlab.diagnose("[" * 70 + "]" * 70), "nests deeper"),
        (lambda: mmlab.cost([(9, 9)] * 1001, "gemma3"), "limit of 1,000"),
        (lambda: mmlab.cost("2000000x5", "gemma3"), "1,000,000"),
        (lambda: mmlab.sweep(None, "Hi", seeds=10**9), "4,096"),
        (lambda: mmlab.diagnose(serve="a: &a [1]\nb: [" + "*a," * 50 + "]"), "aliases"),
    ],
)
def test_limits(call, words):
    with pytest.raises(mmlab.MmlabError, match=words):
        call()


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(mmlab.MmlabError, match="256 MiB"):
        mmlab.diagnose(tmp_path / "huge.json")


def test_an_address_is_fetched_only_when_asked_and_within_limits(monkeypatch):
    asked, png = [], io.BytesIO()
    PIL.Image.new("RGB", (1024, 1024)).save(png, "PNG")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png.getvalue())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        part = {
            "type": "image_url",
            "image_url": {"url": f"http://127.0.0.1:{server.server_port}/a"},
        }
        given = {
            "request": [{"role": "user", "content": [part]}],
            "model": "guard4",
            "vllm": "0.9.2",
            "gpu": "L4",
        }
        assert "each image's size" in " ".join(mmlab.diagnose(**given).sharpen)
        assert mmlab.diagnose(**given, images="1024x1024").errors
        assert asked == []
        assert mmlab.diagnose(**given, fetch=True).errors
        monkeypatch.setattr(limits, "FETCH_BYTES", 100)
        with pytest.raises(mmlab.MmlabError, match="over the limit"):
            mmlab.diagnose(**given, fetch=True)
        server.shutdown()


@pytest.mark.parametrize(
    ("typed", "prompt"),
    [
        ('{"prompt": "two\nlines"}', "two\nlines"),
        (r'{"prompt": "C:\data"}', "C:\\data"),
        (r"{'prompt': '\U0001F600'}", "😀"),
        (r'{"prompt": "\ud83d\ude00 \/"}', "😀 /"),
        ("{“prompt”: “a”}", "a"),
        ('{prompt: "a", /* note */}', "a"),
    ],
)
def test_escapes_and_quotes_mean_what_was_meant(typed, prompt):
    assert read_case(typed).request.prompt == prompt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_a_log_of_colour_codes_reads_in_any_unicode(tmp_path, encoding):
    text = "\x1b[1mx\x1b[0m" * 9 + " ÀÉÎõü\nvLLM API server version 0.9.2\n"
    (tmp_path / "log").write_bytes(text.encode(encoding))
    assert read_case(log=tmp_path / "log").deployment.vllm == "0.9.2"


def test_a_folder_has_no_file_that_is_passed_over_in_silence(tmp_path):
    for name, kind in {"a.jp2": "JPEG2000", "b.mpo": "MPO", "c": "PNG", "d.bin": "JPEG"}.items():
        PIL.Image.new("RGB", (64, 48)).save(tmp_path / name, kind)
    for name in ("e.heif", "f.dat", "notes.txt", ".DS_Store"):
        (tmp_path / name).write_bytes(b"no image")
    skipped = []
    kinds = {name: type(item).__name__ for name, item in read_dataset(tmp_path, skipped.append)}
    images = dict.fromkeys(["a.jp2", "b.mpo", "c", "d.bin"], "Image")
    assert kinds == images | {"e.heif": "MmlabError", "f.dat": "NotCovered"}
    assert sorted(skipped) == [".DS_Store", "notes.txt"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "frames"])
def test_a_truncated_image_of_any_format_is_found(kind):
    file, picture = io.BytesIO(), PIL.Image.effect_noise((200, 200), 60)
    if kind == "frames":
        picture.save(file, "GIF", save_all=True, append_images=[picture.rotate(90)])
    else:
        picture.save(file, kind)
    whole = file.getvalue()
    assert why_undecodable(read_image(whole)) is None
    assert why_undecodable(read_image(whole[: len(whole) * 3 // 4]))

"""Nothing reaches a report but what the allow-list names. Every key here is made up."""

import base64
import dataclasses
import io
import json
import random
import re
import socket
import string
import typing
import zipfile
from pathlib import Path

import PIL.Image
import PIL.PngImagePlugin
import pytest

import mmlab
from mmlab.core.facts import read_facts
from mmlab.core.messages import Text
from mmlab.core.result import Basis, CaseResult, Result
from mmlab.core.secrets import scrub, scrub_error
from mmlab.core.storage import to_plain
from mmlab.reports import documents
from mmlab.reports.allow_list import Rule, map_fields, map_strings, rules_of
from mmlab.reports.public_names import is_public
from mmlab.reports.stored import KINDS

GUARD, GEMMA = "meta-llama/Llama-Guard-4-12B", "google/gemma-3-4b-it"
ON = {"vllm": "0.9.2", "gpu": "A100"}
# Lower-case letters are the hard case: no scanner takes them for a key.
ALPHABETS = [string.ascii_lowercase, string.ascii_letters + string.digits]


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """They are drawn from the published results, and take most of the time."""
    monkeypatch.setattr(documents, "_figure", lambda result: None)


def members(made):
    with zipfile.ZipFile(io.BytesIO(made.to_bytes(".zip"))) as archive:
        found = {each.filename: archive.read(each) for each in archive.infolist()}
    return found | {"names": " ".join(found).encode(), "repr": repr(made).encode()}


def assert_absent(marker, made):
    for name, content in members(made).items():
        text = content.decode(errors="replace").lower()
        at = text.find(marker.lower())
        assert at < 0, f"{name}: {text[max(0, at - 150) : at + 50]}"


def chat(*content, **options):
    return {"messages": [{"role": "user", "content": list(content)}], **options}


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


HANGS = chat("Is this ok?", (4000, 4000))
FLAGS = """
    --api-key @ --hf-token @ --host @.example --served-model-name @ @2 --download-dir /data/@
    --ssl-keyfile /etc/@.key --chat-template @.jinja --tokenizer @/tok --revision @ --root-path /@
    --lora-modules @=/loras/@ --middleware @.auth --allowed-origins '["https://@.example"]'
    --kv-transfer-config '{"kv_ip": "@"}' --speculative-config '{"model": "/m/@"}' --port 8000
    --hf-overrides '{"_name_or_path": "@"}' --compilation-config '{"cache_dir": "/tmp/@"}'
    --otlp-traces-endpoint http://@:4317 --quantization @ --a-flag-of-the-future @
    --mm-processor-kwargs '{"cache": "@"}' --allowed-local-media-path /home/@
""".replace("\n", " ")
SERVED = {
    "command": f"MY_KEY=@ VLLM_HOST_IP=@ vllm serve {GUARD} {FLAGS}",
    "folder": "vllm serve /mnt/@/Llama-Guard-4-12B --served-model-name @",
    "docker": f"docker run --name @ -v /home/@:/root --env MY_KEY=@ -e OTHER=@ registry.@.example/vllm-openai:v0.9.2 --model {GUARD} --api-key=@",
    "script": f"#!/bin/bash\n# for @\nexport TEAM=@\ncd /srv/@\nvllm serve {GUARD} --api-key $TEAM > @.log",
    "compose": f'services:\n  @:\n    image: vllm/vllm-openai:v0.9.2\n    environment:\n      TEAM: @\n    entrypoint: ["vllm", "serve", "{GUARD}", "--api-key", "@"]\n',
    "kubernetes": f"kind: Pod\nmetadata:\n  name: @\nspec:\n  containers:\n  - name: @\n    image: vllm/vllm-openai:v0.9.2\n    env:\n    - name: TEAM\n      value: @\n    args: [--model, {GUARD}, --api-key, @]\n",
    "helm": f"model: {GUARD}\nextraArgs: [--api-key, @]\nenv:\n  - name: MY_TOKEN\n    value: @\n",
    "python": f'import os\nos.environ["TEAM"] = "@"\nllm = LLM("{GUARD}", hf_token="@", download_dir="/data/@")',
}
REQUESTS = {
    "body": json.dumps(
        chat("Is this ok?", link("4000x4000"), link("https://bob:@@@.example/@.png?sig=@"))
        | dict.fromkeys(("user", "api_key", "request_id", "cache_salt", "model"), "@")
        | {name: {"note": "@"} for name in ("metadata", "extra_query", "extra_headers", "new")}
        | {"images": ["@"], "chat_template_kwargs": {"user": "@"}}
    ),
    "curl": "curl -u bob:@ -H 'X-Team: @' -H 'Authorization: Token @' http://@.example/v1/chat/completions -d '"
    + json.dumps(chat("Is this ok?", link("4000x4000"), link("file:///srv/@/@.png")))
    + "'",
    "client": 'from openai import OpenAI\nclient = OpenAI(base_url="http://@:8000/v1", api_key="@")\n'
    'client.chat.completions.create(model="@", extra_headers={"X": "@"}, messages=[{"role": "user",'
    ' "content": [{"type": "image_url", "image_url": {"url": "https://@.example/@.jpg"}}]}])',
    "clips": json.dumps(
        chat(
            "Is this ok?",
            {"type": "video_url", "video_url": {"url": "https://@.example/@.mp4"}},
            {"type": "audio_url", "audio_url": {"url": "https://@.example/@.wav"}},
        )
    ),
}
TRACEBACK = """Traceback (most recent call last):
  File "/home/@/@/@.py", line 3, in @
    client.send("@")
  File "/opt/@/lib/python3.12/site-packages/@/core.py", line 9, in @
    @()
  File "/home/@/.venv/lib/python3.12/site-packages/vllm/multimodal/processing.py", line 1600, in apply
    raise RuntimeError(@)
"""
COLLECT_ENV = """Collecting environment information...
OS                           : Ubuntu 22.04.5 LTS (x86_64)
Python platform              : Linux-5.15.0-@-x86_64-with-glibc2.35
PyTorch version              : 2.7.0+@
GPU models and configuration : GPU 0: NVIDIA A100-SXM4-80GB
cuDNN version                : /opt/@/libcudnn.so.9
Hostname: @
[pip3] transformers==4.53.2+@
[pip3] torch-@==1.0
[conda] numpy   2.2.6   pypi_0   @
vLLM Version                 : 0.9.2+@
LD_LIBRARY_PATH=/home/@/lib
VLLM_CACHE_ROOT=/data/@
NCCL_SOCKET_IFNAME=@
NCCL_DEBUG=INFO
"""
LOGS = {
    "lines": f"INFO 07-01 10:00:00 [cli_args.py:1] non-default args: {{'model': '{GUARD}', 'api_key': ['@'], 'served_model_name': ['@'], 'chat_template': '/@/t.jinja'}}\n"
    "INFO 07-01 10:00:01 [logger.py:43] Received request @: prompt: '@'\nWARNING 07-01 10:00:02 [x.py:1] @ is slow\n"
    "@ Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 1 reqs, @\n",
    "known error": TRACEBACK
    + "RuntimeError: @: Expected there to be 1 prompt updates corresponding to 1 image items, but instead found 0 prompt updates! In @.\n",
    "unknown error": TRACEBACK
    + "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='@', port=443): Max retries exceeded with url: /@.jpg?sig=@ (Caused by x)\n",
    "command in an error": "subprocess.CalledProcessError: Command '['vllm', 'serve', 'x', '--api-key', '@']' returned 1.\n",
    "file in an error": "RuntimeError: cannot use '/data/@/a b/@.png', @.jpg, s3://@/x, C:\\@\\x or @@@.com with TEAM=@\n",
    "collect_env": COLLECT_ENV,
}
ISSUE = f"""### Your current environment
Running at @ for the @ team, see https://@.example/@.

```text
{COLLECT_ENV}```

### Describe the bug
```bash
$ export TEAM=@
$ vllm serve {GUARD} --max-model-len $@ --config @.yaml --dtype @ --max-num-seqs @ @
$ vllm serve /mnt/@/gemma-3-4b-it --served-model-name @ --chat-template-content-format @
```

```python
import base64, requests
photo = base64.b64encode(open("/home/@/@.jpg", "rb").read()).decode()  # from @
parts = [{{"type": "text", "text": load("@")}}, {{"type": "image_url", "image_url": {{"url": "@.png"}}}}]
body = {{"model": "@", "messages": [{{"role": "user", "name": "@", "content": parts}}], "user": @.id}}
requests.post("http://@/v1/chat/completions", json=body, headers={{"X-Key": "@"}}, auth=("@", "@"))
```

```
{LOGS["known error"]}```
"""
CASES = {
    "a whole issue": {"request": ISSUE},
    "a broken request": {
        "request": f'vllm serve {GUARD}\n\n```json\n{{"messages": [{{"@": "@"}}]}}\n```'
    },
    **{f"serve: {name}": {"request": HANGS, "serve": text} for name, text in SERVED.items()},
    **{f"request: {name}": {"request": text, "model": GUARD} for name, text in REQUESTS.items()},
    **{
        f"log: {name}": {"request": HANGS, "model": GUARD, "log": text}
        for name, text in LOGS.items()
    },
}


def marker_for(name, alphabet):
    return "z" + "".join(random.Random(f"{name}{alphabet}").choices(alphabet, k=11))


def planted(text, marker):
    return text.replace("@@@", "@\0@").replace("@", marker).replace("\0", "@")


@pytest.mark.parametrize("alphabet", ALPHABETS, ids=["letters", "mixed"])
@pytest.mark.parametrize("name", CASES)
def test_a_marker_in_any_private_place_reaches_no_form(name, alphabet):
    marker = marker_for(name, alphabet)
    given = {k: planted(v, marker) if isinstance(v, str) else v for k, v in CASES[name].items()}
    assert marker in str(given)
    keep_text = alphabet == ALPHABETS[0]
    assert_absent(marker, mmlab.report(mmlab.diagnose(**given, **ON), keep_text=keep_text))


@pytest.mark.parametrize("keep_images", [False, True])
def test_nor_does_the_name_or_metadata_of_a_file(tmp_path, keep_images):
    marker = marker_for("files", ALPHABETS[0])
    photos, model = tmp_path / f"{marker}-photos", tmp_path / f"{marker}-model"
    photos.mkdir(), model.mkdir()
    (model / "config.json").write_text(
        json.dumps({"model_type": "llama4", "_name_or_path": marker})
    )
    exif, notes = PIL.Image.Exif(), PIL.PngImagePlugin.PngInfo()
    exif[0x013B], exif[0x0112] = marker, 6
    notes.add_text("Author", marker)
    picture = PIL.Image.new("RGB", (1100, 1100), "red")
    picture.save(jpeg := photos / f"{marker}.jpg", exif=exif, comment=marker)
    picture.save(png := photos / f"{marker}.png", pnginfo=notes)
    picture.save(webp := photos / f"{marker}.webp", exif=exif)
    (photos / f"{marker} 2.png").write_text(marker)
    lines = tmp_path / f"{marker}.jsonl"
    lines.write_text(
        json.dumps({"custom_id": marker, "body": chat("Hi", link("4000x4000"))}) + f"\n{{{marker}\n"
    )
    results = [
        mmlab.diagnose(chat("Is this ok?", jpeg, png, webp), model=model, **ON),
        mmlab.budget(jpeg, model, **ON),
        mmlab.cost([png], model),
        mmlab.tokens(chat("Hi", png), model),
        mmlab.compare([model, "gemma3"]),
        mmlab.scan(photos, model, **ON),
        mmlab.scan(lines, model, **ON),
    ]
    made = mmlab.report(results, keep_images=keep_images)
    assert_absent(marker, made)
    assert made.results[0].codes[0] == "encoder-hang"
    assert [len(scan.problems) for scan in made.results[-2:]] == [4, 2]
    kept = made.results[0].request.images
    assert [image.has_pixels for image in kept] == [keep_images] * 3
    for image, file in zip(kept if keep_images else (), (jpeg, png, webp), strict=False):
        with PIL.Image.open(io.BytesIO(image.data)) as new, PIL.Image.open(file) as old:
            assert new.tobytes() == old.convert("RGB").tobytes()
            assert new.getexif().get(0x0112) == old.getexif().get(0x0112)


def stored_results():
    return mmlab.open_report(Path(__file__).parents[1] / "formats" / "report-1.json").results


def with_marker(marker, wrap):
    """Return a result of each kind, with the marker in every sentence and private field."""

    def plant(owner, name, rule, value):
        if rule in ("sentence", "template"):
            return map_strings(value, wrap)
        if rule == "private" and not isinstance(value, bytes):
            return map_strings(value, lambda text: f"{text} {marker}")
        return value

    results = map_fields(stored_results()[2:], plant)
    assert json.dumps(to_plain(results)).count(marker) > 50
    return results


def test_a_value_in_any_sentence_of_any_kind_is_hidden():
    """Whatever a later reader or check puts into a template."""
    marker = marker_for("fields", ALPHABETS[0])
    results = with_marker(marker, lambda _: Text("Quokkas like {food}.", food=marker))
    stored = mmlab.report(results, keep_text=True).to_bytes(".json").decode()
    assert marker not in stored
    assert "Quokkas like [hidden]." in stored


def test_a_plain_string_in_any_sentence_is_shown_for_review():
    marker = marker_for("fields", ALPHABETS[0])
    made = mmlab.report(with_marker(marker, lambda _: f"{marker}, said Bob"), keep_text=True)
    assert f"{marker}, said Bob" in [text for _, text in made.free_text]


@pytest.mark.parametrize(
    ("value", "published"),
    [
        *[(name, True) for name in ("--max-model-len 8k", "0.10.1.1", "A100-SXM4-80GB", GEMMA)],
        *[(name, True) for name in ("<|image|>", '{"max_pixels": 9}', "Gemma3ForCausalLM")],
        *[
            (name, False)
            for name in ("10.1.2.3", "555-867-5309", "/data/model", "ZorbaForCausalLM")
        ],
        # These are words of mmlab's own templates and comments.
        *[(name, False) for name in ("scheduler charges", "forever", "stranger")],
    ],
)
def test_only_numbers_and_recorded_names_are_public(value, published):
    assert is_public(value) == published


def classes_in(hint, found):
    if dataclasses.is_dataclass(hint) and hint not in found:
        found.add(hint)
        for name, inner in typing.get_type_hints(hint).items():
            if rules_of(hint).get(name) != "private":
                classes_in(inner, found)
    for inner in typing.get_args(hint):
        classes_in(inner, found)
    return found


def test_the_allow_list_knows_every_kind_and_field():
    kinds = {*Result.__subclasses__(), *CaseResult.__subclasses__()} - {CaseResult}
    assert {kind for kind in kinds if kind.__module__.startswith("mmlab.")} == set(KINDS.values())
    classes = classes_in(tuple[*KINDS.values()], set())
    fields = {
        (base.__name__, name): rule
        for owner in classes
        for base in owner.__mro__[:-1]
        for name, rule in rules_of(owner).items()
    }
    unknown = [field for field, rule in fields.items() if rule is None]
    assert not unknown, f"Reports leave these out until facts/reports.toml has them: {unknown}"
    for owner, rules in read_facts("reports.toml")["fields"].items():
        assert set(rules) <= set(typing.get_args(Rule))
        assert [
            name for names in rules.values() for name in names if (owner, name) not in fields
        ] == []


def test_an_unknown_field_is_left_out_and_an_unknown_kind_refused():
    @dataclasses.dataclass(frozen=True)
    class Wider(Basis):
        owner: str = ""
        ids: tuple[int, ...] = ()

    @dataclasses.dataclass(frozen=True)
    class Novel(Result):
        pass

    costs = mmlab.cost((9, 9), "gemma3")
    wider = dataclasses.replace(costs, basis=Wider("calculated", GEMMA, owner="image", ids=(7,)))
    assert mmlab.report(wider).results[0].basis == Wider("calculated", GEMMA)
    with pytest.raises(mmlab.MmlabError, match="cannot hold a Novel"):
        mmlab.report(Novel(costs.basis))


KEY = "Qm7Zt2Lw9Xc4Vb8Nr5Hj"
PIXELS = base64.b64encode(random.Random(0).randbytes(300)).decode()
SECRETS = [
    ('{"token": "@"}', "tangerine"),
    ("Authorization: Token @", "tangerine"),
    ("my password is @.", "hunter2"),
    ("curl -u bob:@ localhost", "tangerine"),
    ("- name: DB_PASSWORD\n  value: @", "tangerine"),
    ("['--api-key', '@']", "tangerine"),
    ("-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----", "tangerine"),
    ("pay with sk_live_@ now", "abcdefghijklmnopqrstuvwx"),
    ("glpat-@", "abcdefghijklmnopqrst"),
    ("请使用hf_@这个", "abcdefghijklmnopqrstuvwxyzabcdefgh"),
    ("SG.@", "a" * 22 + "." + "b" * 43),  # this and the next only the scanner knows
    ("sq0csp-@", "abc" * 14 + "d"),
    ("use @ for it", KEY),
    ("see https://@/a.png?sig=1.", "files.acme.example"),
    ("ask @", "bob@acme.example"),
    ("on @ or so", "10.20.30.40:8000"),
    ("on @", "gpu7.acme.internal"),
    ("in @", "/srv/acme/plans.txt"),
    ("data:image/png;base64,@", PIXELS),
    ("here: @ ok", "\n".join(PIXELS[at : at + 76] for at in range(0, 400, 76))),
]


@pytest.mark.parametrize(("text", "secret"), SECRETS, ids=[text[:20] for text, _ in SECRETS])
def test_free_text_loses_secrets_addresses_and_base64(text, secret, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)  # the scanner can try keys online, and must not
    text = f"Before. {text.replace('@', secret)}\nAfter."
    made = mmlab.report(mmlab.diagnose(chat(text, (64, 64)), model=GEMMA, **ON), keep_text=True)
    stored = made.to_bytes(".json").decode()
    assert not [line for line in secret.splitlines() if line[:16] in stored or line[-16:] in stored]
    (shown,) = (text for where, text in made.free_text if where == "the prompt")
    assert (shown[:7], shown[-6:]) == ("Before.", "After.")


@pytest.mark.parametrize(
    "text",
    [
        'Is 3/4 of it red and/or blue? Answer at 12:30, e.g. in JSON: {"colour": "red"}.\n\n',
        "<bos><start_of_turn>user\n<start_of_image>\n/no_think</think> <|image_pad|> [IMG]",
        "这张图片里有什么？ Be the change you wish to see. max_tokens=100, 1920x1080, v0.10.1.1",
        "Is HuggingFaceTB/SmolVLM-256M-Instruct like RedHatAI/Qwen2.5-VL-72B-Instruct-FP8-Dynamic?",
        "x" * 5000,
    ],
)
def test_ordinary_prompts_stay_as_they_are(text):
    assert scrub(text) == text


@pytest.mark.parametrize(
    "line",
    [
        "AttributeError: 'Gemma3ForConditionalGeneration' object has no attribute 'lm_head'",
        "KeyError: 'pixel_values'",
        "RuntimeError: shape '[2, 256, 1152]' is invalid for torch.float8_e4m3fn on cuda:0",
        "OSError: no file named config.json",
        '"POST /v1/chat/completions HTTP/1.1" 401 Unauthorized',
    ],
)
def test_ordinary_errors_stay_as_they_are(line):
    assert scrub_error(line, is_public) == line


def test_harmless_values_stay_and_other_flags_keep_their_names():
    serve = f"vllm serve {GUARD} -tp 2 --quantization fp8 --enforce-eager --host 10.1.2.3"
    found = mmlab.diagnose(HANGS | {"temperature": 0.3}, serve=serve, **ON)
    made = mmlab.report(found)
    assert made.results[0].findings[0].message == found.findings[0].message
    text = made.to_bytes(".md").decode()
    assert "--tensor-parallel-size 2 --quantization fp8 --enforce-eager\n" in text
    assert "withheld:** \\--host" in text
    assert "temperature=0.3" in text


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolVLM-256M-Instruct", "RedHatAI/Qwen2.5-VL-72B-Instruct-FP8-Dynamic"]
)
def test_a_hub_id_stays(model):
    script = mmlab.report(mmlab.diagnose(chat("Hi"), model=model)).to_bytes(".py").decode()
    assert f'MODEL = "{model}"' in script


@pytest.mark.parametrize("case", sorted(mmlab.sample("cases").glob("*.json")), ids=lambda p: p.stem)
def test_a_sample_cases_report_hides_nothing_and_has_no_free_text(case):
    assert_whole(mmlab.diagnose(case))


@pytest.mark.parametrize(
    "calculate",
    [
        mmlab.matrix,
        lambda: mmlab.memory(GEMMA, gpu="T4"),
        lambda: mmlab.memory(GUARD, gpu="L4", images=(640, 480)),
        lambda: mmlab.budget("1280x720x900@30", "qwen2.5-vl", max_model_len=8192),
        lambda: mmlab.budget_map(GUARD, points=9, **ON),
        lambda: mmlab.worst_case(GUARD, **ON),
        lambda: mmlab.compare(["gemma3", "guard4"]),
        lambda: mmlab.newline_grid("gemma3", max_newlines=1),
        lambda: mmlab.scan(mmlab.sample("house.png"), GUARD, **ON),
    ],
)
def test_nor_does_that_of_any_other_calculation(calculate):
    assert_whole(calculate())


def assert_whole(result):
    made = mmlab.report(result)
    assert re.findall(r".{60}\[hidden\]", made.to_bytes(".json").decode()) == []
    assert made.free_text == ()


def test_the_free_text_is_shown_before_it_is_saved(tmp_path, capsys, monkeypatch):
    log = "KeyError: 'zanzibar'\n"
    found = mmlab.diagnose(chat("Acme's plan"), model=GEMMA, log=log, **ON)
    made = mmlab.report(found, title="Wombat fails", keep_text=True)
    texts = ["Acme's plan", "KeyError: 'zanzibar'", "Wombat fails"]
    assert sorted(each.text for each in made.free_text) == sorted(texts)
    made.save(tmp_path / "bug.md")
    shown = capsys.readouterr().err
    assert all(text in shown for text in texts)
    assert "Wombat fails" in made._repr_html_()
    assert mmlab.open_report(made.save(tmp_path / "bug.json")).free_text == made.free_text


@pytest.mark.parametrize("host", ["10.1.2.3:8000", "gpu7.acme.example", "zorba:8000"])
@pytest.mark.parametrize("is_template", [False, True])
def test_a_servers_host_and_build_label_leave_the_versions(host, is_template):
    note = Text("vLLM {version} at {host}", version="0.9.2+acme", host=host)
    versions = (note if is_template else f"vLLM 0.9.2+acme at {host}", "fault: global-rope")
    sweep = next(result for result in stored_results() if type(result).__name__ == "Sweep")
    sweep = dataclasses.replace(sweep, basis=dataclasses.replace(sweep.basis, versions=versions))
    assert mmlab.report(sweep).results[0].basis.versions == ("vLLM 0.9.2 at …", versions[1])

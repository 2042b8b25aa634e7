"""Printed commands keep their flags, secrets leave a case as it is read, and pastes stay put."""

import json
import subprocess

import PIL.Image
import pytest

import mmlab
from mmlab.read.case import read_case
from mmlab.read.pasted import read_deployment
from mmlab.show.footer import origin_of
from mmlab.widgets.call import api

MODEL = "google/gemma-3-4b-it"
SERVE = f"vllm serve {MODEL}"
KEY = "zorba-open-sesame"


def chat(content):
    return {"model": MODEL, "messages": [{"role": "user", "content": content}]}


def with_image(url):
    return chat([{"type": "image_url", "image_url": {"url": url}}])


def run_in_bash(command, folder, **variables):
    """Return the arguments and the variables that vLLM would get."""
    script = f"vllm() {{ printf '%s\\0' \"$@\"; printf '\\1'; env -0; }}\n{command}"
    environment = {"PATH": "/usr/bin:/bin", "HOME": "/home/ada"} | variables
    output = subprocess.check_output(["bash", "-c", script], env=environment, cwd=folder, text=True)
    words, _, exported = output.partition("\1")
    pairs = (pair.split("=", 1) for pair in exported.split("\0") if pair)
    return words.split("\0")[:-1], dict(pairs)


def test_a_fixed_command_keeps_every_flag_and_variable(command, tmp_path):
    serve = (
        "CUDA_VISIBLE_DEVICES=0,1 VLLM_LOGGING_LEVEL=$LEVEL HF_TOKEN=madeup123 NO_COLOR=1 "
        f"vllm serve meta-llama/Llama-Guard-4-12B --host 0.0.0.0 --api-key {KEY} "
        "--hf-token madeup456 --port $PORT -tp $TP --download-dir ~/models --dtype auto "
        '--allow-credentials --root-path "$ROOT/v 1" $MORE'
    )
    request = json.dumps(with_image("4000x4000") | {"model": "meta-llama/Llama-Guard-4-12B"})
    _, answer = command("diagnose", request, "--serve", serve, "--vllm", "0.9.2")
    fixed = answer["findings"][0]["fixed_command"]
    assert '--api-key "$VLLM_API_KEY" --hf-token "$HF_TOKEN" --port $PORT -tp $TP' in fixed
    assert "madeup" not in json.dumps(answer)
    shell = {"VLLM_API_KEY": "k", "HF_TOKEN": "t", "PORT": "81", "TP": "2", "LEVEL": "DEBUG"}
    words, variables = run_in_bash(fixed, tmp_path, ROOT="/a b", MORE="--seed 1", **shell)
    expected = {
        "--host": "0.0.0.0",
        "--api-key": "k",
        "--hf-token": "t",
        "--port": "81",
        "-tp": "2",
        "--download-dir": "/home/ada/models",
        "--dtype": "auto",
        "--root-path": "/a b/v 1",
        "--seed": "1",
    }
    assert {flag: words[words.index(flag) + 1] for flag in expected} == expected
    assert "--allow-credentials" in words
    names = ("CUDA_VISIBLE_DEVICES", "VLLM_LOGGING_LEVEL", "HF_TOKEN", "NO_COLOR")
    assert [variables[name] for name in names] == ["0,1", "DEBUG", "t", "1"]


@pytest.mark.parametrize(
    "paste",
    [
        f"docker run --gpus all -p 8000:8000 vllm/vllm-openai --model {MODEL} --api-key {KEY}",
        f"model: {MODEL}\napi-key: {KEY}\n",
        f"INFO 07-14 10:00:05 [a.py:3] non-default args: {{'model': '{MODEL}', 'api_key': ['{KEY}']}}",
        f"import subprocess\nsubprocess.run(['vllm', 'serve', '{MODEL}', '--api-key', '{KEY}'])",
    ],
)
def test_a_key_stays_as_a_placeholder_in_every_form(paste):
    assert read_case(paste).deployment.command() == f'{SERVE} --api-key "$VLLM_API_KEY"'


def test_a_command_from_a_log_keeps_the_flags_that_no_check_reads():
    given = {"model_tag": MODEL, "host": "127.0.0.1", "port": 81, "enable_lora": True}
    case = read_case(log=f"INFO 07-14 10:00:05 [a.py:3] non-default args: {given}")
    assert case.deployment.command() == f"{SERVE} --host 127.0.0.1 --port 81 --enable-lora"


@pytest.mark.parametrize(
    "value",
    [
        "$(touch${IFS}ran)",
        "`touch ran`",
        "'$(touch ran)'",
        '"$A$(touch ran)"',
        "\"$A\"'`touch ran`; $B'",
        "${A:+$(touch ran)}",
        "~/'a;touch ran'",
    ],
)
def test_nothing_pasted_runs_in_a_printed_command(value, tmp_path):
    printed = read_deployment(
        f"VLLM_X={value} {SERVE} --port {value} --root-path {value}"
    ).command()
    words, variables = run_in_bash(printed, tmp_path, A="a", B="expanded")
    assert list(tmp_path.iterdir()) == []
    assert len(words) == 6
    assert "VLLM_X" in variables
    assert "expanded" not in " ".join(words)


GIVEN_AS_SECRET = [
    f"{SERVE} --api-key {KEY}",
    f"{SERVE} --api-key={KEY}",
    f"{SERVE} --api-key -{KEY}",
    f"{SERVE} --api-key first-key1 {KEY}",
    f"{SERVE} --api-key \\\n    {KEY}",
    f"{SERVE} --api-key\n{KEY}",
    f"{SERVE} --hf-token '{KEY}'",
    f"K={KEY}\n{SERVE} --api-key $K",
    f"{SERVE} --api-key ${{API_KEY:-{KEY}}}",
    f"HF_TOKEN={KEY} {SERVE}",
    f"curl -u ada:{KEY} localhost:8000/health",
    f"curl -H 'Authorization: Bearer {KEY}' localhost:8000/health",
    f"curl -H 'Authorization: Basic {KEY}' localhost:8000/health",
    f"curl http://ada:{KEY}@localhost:8000/health",
    f"from openai import OpenAI\nclient = OpenAI(api_key='{KEY}')",
    f"from openai import OpenAI\nk = '{KEY}'\nclient = OpenAI(api_key=k)",
    f"import os\nos.environ['HF_TOKEN'] = '{KEY}'",
    f"args:\n  - --model\n  - {MODEL}\n  - --api-key\n  - {KEY}\n",
    f"env:\n  - name: VLLM_API_KEY\n    value: {KEY}\nargs: [--model, {MODEL}]\n",
    f"INFO 07-14 10:00:05 [a.py:3] non-default args: {{'api_key': ['first-key1', '{KEY}']}}",
    f"subprocess.CalledProcessError: Command '['vllm', '--api-key', '{KEY}']' returned 1.",
    f"ERROR 07-14 10:00:05 [a.py:3] ['--api-key',\nERROR 07-14 10:00:05 [a.py:3]  '{KEY}']",
]


@pytest.mark.parametrize("given", GIVEN_AS_SECRET)
def test_a_secret_is_removed_wherever_it_recurs(given):
    pastes = [
        given,
        f"ERROR 07-14 10:00:06 [a.py:3] KeyError: '{KEY}'\n",
        f"I sent {KEY} with it, and it fails.",
        f"{SERVE} --root-path /{KEY} {KEY}",
        json.dumps(chat(f"Is {KEY} right?")),
    ]
    case = read_case(pastes, forgiving=True)
    assert "sesame" not in repr(case) + case.reading.traceback
    assert "KeyError" in [failure.chain[0].type for failure in case.log.failures]
    assert "sesame" not in mmlab.text(mmlab.diagnose(pastes))


@pytest.mark.parametrize("given", GIVEN_AS_SECRET[:-1])
def test_copied_code_holds_no_key_however_its_lines_wrap(given):
    for padding in range(0, 96, 3):
        code = repr(api("diagnose", "x" * padding + " " + given, log=f"KeyError: '{KEY}'"))
        assert "sesame" not in code
        compile(code, "copied", "eval")


def test_an_error_holds_no_key():
    with pytest.raises(mmlab.MmlabError) as raised:
        read_case(chat("Hi"), serve=f"{SERVE} --api-key {KEY} --max-model-len {KEY}")
    assert "--max-model-len" in str(raised.value)
    assert "sesame" not in str(raised.value)


def test_a_key_with_a_leading_dash_gets_no_tick():
    found = mmlab.diagnose(chat("Hi"), serve=f"{SERVE} --api-key -{KEY}", vllm="0.35.0")
    assert found.status != "no fault found"


@pytest.mark.parametrize("key", ["EMPTY", "none", "x", "8192", "model", "anything"])
def test_a_placeholder_key_damages_nothing(key):
    text = "An EMPTY box, none of x, 8192 times: can the model see anything?"
    case = read_case(chat(text), serve=f"{SERVE} --api-key {key}", log=f"ValueError: {text}")
    assert case.request.text == case.log.failures[0].chain[0].message == text


def test_a_prompt_keeps_its_own_words():
    text = "My password: hunter2-xyz. Is api_key=abc123456 safe?"
    assert read_case(json.dumps(chat(text)), serve=SERVE).request.text == text


def test_a_footer_names_nothing_private():
    serve = (
        "vllm serve /srv/acme/gemma-3-4b-it --host gpu.acme.example --port 8123 -tp 2 "
        "--served-model-name acme-prod --download-dir /srv/acme --max-model-len 8192"
    )
    request = with_image("64x64") | {"model": "acme-prod"}
    footer = " ".join(origin_of(mmlab.diagnose(request, serve=serve)))
    assert "acme" not in footer
    assert "8123" not in footer
    assert "--max-model-len 8192" in footer
    assert "--tensor-parallel-size 2" in footer


@pytest.fixture
def folders(tmp_path):
    """A paste's own folder and another, each with a config, a request and an image."""
    for name in ("own", "other"):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "config.yaml").write_text("max-model-len: 4321\n")
        (folder / "body.json").write_text(json.dumps(chat("4321")))
        PIL.Image.new("RGB", (4321, 8)).save(folder / "photo.png")
    (tmp_path / "own" / "link").symlink_to(tmp_path / "other")
    return tmp_path / "own", tmp_path / "other"


NAMES_A_FILE = {
    "config": f"{SERVE} --config FOLDER/config.yaml",
    "body": f"{SERVE}\ncurl localhost:8000/v1/chat/completions -d @FOLDER/body.json",
    "path": json.dumps(with_image("FOLDER/photo.png")),
    "file URL": json.dumps(with_image("file://FOLDER/photo.png")),
    "attached": json.dumps({"prompt": "Hi", "multi_modal_data": {"image": ["FOLDER/photo.png"]}}),
    "frames": json.dumps(chat([{"type": "video", "video": ["FOLDER/photo.png"]}])),
    "sample case": json.dumps(
        {"request": chat("Hi"), "serve": f"{SERVE} --config FOLDER/config.yaml"}
    ),
    "manifest": f"args: [--model, {MODEL}, --config, FOLDER/config.yaml]",
    "script": "from vllm import LLM\nllm = LLM('gemma3-4b')\n"
    "llm.chat([{'role': 'user', 'content': [{'type': 'image_url', "
    "'image_url': {'url': 'file://FOLDER/photo.png'}}]}])",
}


@pytest.mark.parametrize("form", NAMES_A_FILE)
def test_a_paste_opens_only_files_under_its_own_folder(form, folders):
    own, other = folders

    def read(folder, as_file=True):
        text = NAMES_A_FILE[form].replace("FOLDER", str(folder))
        (own / "paste.txt").write_text(text)
        case = read_case(own / "paste.txt" if as_file else text, forgiving=True)
        was_opened = "4321" in repr((case.request, case.deployment)).replace(str(own.parent), "")
        assert was_opened != bool(case.reading.unread)
        return was_opened

    assert read(own)
    assert not read(other)
    assert not read(own / "link")
    assert not read(own / ".." / "other")
    assert not read(own, as_file=False)


def test_a_relative_name_is_found_beside_the_paste(folders):
    paste = folders[0] / "start.sh"
    paste.write_text(f"{SERVE} --config config.yaml")
    assert read_case(paste).deployment.max_model_len == 4321


def test_the_users_own_values_open_their_files(folders):
    _, other = folders
    photo = str(other / "photo.png")
    case = read_case(with_image(photo), serve=f"{SERVE} --config {other}/config.yaml")
    assert (case.request.images[0].width, case.deployment.max_model_len) == (4321, 4321)
    case = read_case(json.dumps(with_image(f"file://{photo}")), images=[photo], forgiving=True)
    assert (case.request.images[0].width, case.reading.unread) == (4321, ())
    curl = f"curl localhost:8000/v1/chat/completions -d @{other}/body.json"
    assert read_case([curl, other / "body.json"], forgiving=True).reading.unread == ()

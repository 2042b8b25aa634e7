"""Shell in its dialects, containers and manifests."""

import json
import shlex
import subprocess

import pytest

import mmlab
from mmlab.read.case import read_case
from mmlab.read.paste.shell import Shell
from mmlab.read.pasted import read_deployment

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"


@pytest.mark.parametrize(
    "script",
    [
        r"""show a\ b 'c d'"e f" "g\"h\\" $'i\nj\'' '' --k=l\ m""",
        """A=1; B="$A 2"\nexport C=${B}3\nshow $B "$B" ${C} "${D:-4 5}" x$A$A $((4 * 1024))""",
        """ARGS=(--a "b c"\n  --d)\nARGS+=(e)\nshow "${ARGS[@]}" # --f""",
        """N=5\nBODY=$(cat <<EOF\n{"n": $N, "s": "a\\"b"}\nEOF\n)\nshow "$BODY" """,
        """show --a \\\n  'b \\\n c' \\\n  --d"""
        """ "#e" f#g '—h' "<i>" """,
        """X=x; show '{"u": "'"$X"'", "v": "it'\\''s"}'""",
    ],
)
def test_words_are_those_of_bash(script):
    define = """show() { printf '%s\\0' "$@"; }\n"""
    printed = subprocess.check_output(["bash", "-c", define + script], text=True, env={})
    assert list(Shell().run(script))[-1].words[1:] == printed.split("\0")[:-1]


BODY = {"model": "m", "messages": [{"role": "user", "content": 'a cat —or a "dog"?'}]}
JSON = json.dumps(BODY, ensure_ascii=False)
ESCAPED = JSON.replace("\\", "\\\\").replace('"', '\\"')
URL = "http://localhost:8000/v1/chat/completions"
CURLS = [
    f"curl {URL} -d '{JSON}'|jq",
    f"curl -sd '{JSON}' {URL}",
    f"me@box:~/work$ time curl {URL} --json '{JSON}'\n```",
    f"export KEY=1\n(venv) [root@gpu ~]# curl {URL} \\\n\n  -H \"Authorization: Bearer $KEY\" \\\n\n  --data='{JSON}'",
    f"curl '{URL}' \\\n  -H 'accept: */*' \\\n  --data-raw $'{JSON.replace(chr(92), chr(92) * 2).replace('—', chr(92) + 'u2014')}'",
    f"echo '{JSON}' | curl {URL} -d @-",
    f"cat > body.json <<'EOF'\n{JSON}\nEOF\ncurl {URL} -d @body.json",
    f"cat <<'EOF' | curl {URL} --data-binary @-\n{JSON}\nEOF",
    f"MODEL=m\ncurl {URL} -d '" + JSON.replace('"m"', '"\'"$MODEL"\'"') + "'",
    f"curl.exe {URL} -d '{ESCAPED}'",
    f'C:\\Users\\me> curl {URL} ^\n -H "Content-Type: application/json" ^\n -d "{ESCAPED}"',
    f'curl ^"{URL}^" ^\n  --data-raw ^"'
    + "".join(f"^{c}" if c in '{}"\\' else c for c in ESCAPED)
    + '^"',
    f'Invoke-WebRequest -Uri "{URL}" `\n-Method "POST" `\n-Body "' + JSON.replace('"', '`"') + '"',
    f"$body = @'\n{JSON}\n'@\nInvoke-RestMethod {URL} -Method Post -Body $body",
    f"wget -qO- {URL} --post-data '{JSON}'",
]


@pytest.mark.parametrize("text", CURLS)
def test_a_body_in_any_dialect(text):
    case = read_case(text, forgiving=True)
    assert (case.request, case.reading.unread) == (read_case(BODY).request, ())


def test_an_apostrophe_in_a_quoted_body_is_text():
    text = f"""curl {URL} -d '{{"messages": [{{"role": "user", "content": "What's this?"}}]}}'"""
    assert read_case(text).request.text == "What's this?"


def test_a_file_that_the_shell_encodes_is_an_image_of_unknown_size():
    image = """{"type":"image_url","image_url":{"url":"data:image/png;base64,'$(base64 -w 0 a.png)'"}}"""
    text = f"""curl {URL} --json '{{"model":"{GEMMA}","messages":[{{"role":"user","content":[{image}]}}]}}'"""
    found = mmlab.diagnose(text, vllm="0.35.0", gpu="L4")
    assert ([str(each) for each in found.request.images], found.codes) == (["of unknown size"], ())


IMAGE = "vllm/vllm-openai:v0.9.2"
DEPLOYMENTS = {
    "a volume": f"docker run --gpus all -v ~/.cache/vllm:/opt/cache/vllm -p 8000:8000 {IMAGE} --model {GUARD}",
    "a default tag": f"sudo docker run -itd --rm -v $MOUNT vllm/vllm-openai:${{TAG:-v0.9.2}} --model {GUARD}",
    "a shell in docker": f"docker run --entrypoint bash {IMAGE} -c 'pip install timm && vllm serve {GUARD}'",
    "a whole script": f'#!/bin/bash\nset -e\nM={GUARD}\nif [ -z "$HF_TOKEN" ]; then\n  echo "no token"\nfi\ndocker run {IMAGE} --model "$M" 2>&1 | tee log',
    "flags after a redirect": f"docker run {IMAGE} > log 2>&1 --model {GUARD}",
    "an entry point": f'services:\n  vllm:\n    image: {IMAGE}\n    entrypoint: ["vllm", "serve", "{GUARD}", "--api-key", "MADEUPKEY123456"]',
    "two services": f"services:\n  gw:\n    image: nginx\n    command: nginx -g 'daemon off;'\n    depends_on: [vllm]\n  vllm:\n    image: {IMAGE}\n    command: {GUARD}",
    "compose's variables": f"services:\n  a:\n    image: vllm/vllm-openai:${{TAG:-v0.9.2}}\n    command: >\n      --model ${{MODEL:-{GUARD}}}\n      --port ${{PORT}}",
    "an init container": f"kind: Pod\nspec:\n  initContainers:\n  - image: {IMAGE}\n    command: [huggingface-cli, download, other/model]\n  containers:\n  - image: {IMAGE}\n    command: [vllm, serve, {GUARD}]",
    "several documents": f"apiVersion: v1\nkind: Service\n---\napiVersion: apps/v1\nspec:\n  template:\n    spec:\n      containers:\n      - image: {IMAGE}\n        env:\n        - {{name: M, value: {GUARD}}}\n        args: [--model, $(M)]\n        livenessProbe:\n          exec:\n            command: [curl, localhost]",
    "Helm values": f"image:\n  repository: vllm/vllm-openai\n  tag: v0.9.2\nmodel: {GUARD}\nextraArgs: [--api-key, MADEUPKEY123456]",
    "production-stack": f"servingEngineSpec:\n  modelSpec:\n  - name: guard\n    repository: vllm/vllm-openai\n    tag: v0.9.2\n    modelURL: {GUARD}\n    vllmConfig:\n      maxModelLen: 8192\n      extraArgs: [--disable-log-requests]",
    "KServe": f"apiVersion: serving.kserve.io/v1beta1\nspec:\n  predictor:\n    model:\n      modelFormat: {{name: huggingface}}\n      imageURL: {IMAGE}\n      storageUri: hf://{GUARD}\n      args: [--model_name={GUARD}, --backend=vllm]",
    "a Dockerfile": f'ARG TAG=v0.9.2\nFROM vllm/vllm-openai:$TAG\nENV M={GUARD}\nRUN pip install \\\n  timm\nCMD ["--model", "$M"]',
    "a Dockerfile's shell form": f"FROM {IMAGE}\nENTRYPOINT vllm serve {GUARD} \\\n  --port 80",
}
LARGE = {"model": GUARD, "messages": [{"role": "user", "content": ["Is this ok?", (4000, 4000)]}]}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_container_that_runs_vllm_is_found(name):
    found = mmlab.diagnose(LARGE, serve=DEPLOYMENTS[name], gpu="A100")
    assert (found.deployment.model, found.deployment.vllm) == (GUARD, "0.9.2")
    assert ([each.code for each in found.errors], found.reading.unread) == (["encoder-hang"], ())
    assert "MADEUPKEY" not in repr(found) + repr(found.reading) + mmlab.text(found)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"docker run nvcr.io/nvidia/vllm:25.09-py3 vllm serve {GEMMA}", {"vllm": "0.10.1.1"}),
        (f"docker run nvcr.io/nvidia/vllm:29.09-py3 vllm serve {GEMMA}", {"vllm": None}),
        (
            f"python -m huggingfaceserver --model_id={GEMMA} --max_model_len 8k",
            {"max_model_len": 8000},
        ),
        (
            f"lmms_eval --model vllm --model_args model={GEMMA},dtype=half",
            {"dtype": "half", "offline": True},
        ),
        (
            f"vllm serve {GEMMA} --mm-processor-kwargs.max_pixels 1m",
            {"mm_processor_kwargs": {"max_pixels": 10**6}},
        ),
        (f"vllm serve {GEMMA} --max-model-len AUTO", {"other_flags": {"max_model_len": "auto"}}),
        (
            f"[Service]\nEnvironment=VLLM_USE_V1=0\nExecStart=/opt/bin/vllm serve {GEMMA}",
            {"use_v1": False},
        ),
        (f"vllm serve {GEMMA} --disable-chunked-prefill", {"enable_chunked_prefill": False}),
        (
            f"vllm serve {GEMMA} --config c.yaml\n\n```yaml\nmax-model-len: 9000\n```",
            {"max_model_len": 9000, "other_flags": {}},
        ),
        (
            f"spec:\n  nodeSelector:\n    nvidia.com/gpu.product: NVIDIA-L4\n  args: [--model, {GEMMA}]",
            {"gpu": "NVIDIA-L4"},
        ),
        (
            f"vllm serve {GEMMA} -dp 2 --gpu-memory-util .8 --served-model-name a b",
            {
                "other_flags": {
                    "data_parallel_size": "2",
                    "gpu_memory_utilization": ".8",
                    "served_model_name": ["a", "b"],
                }
            },
        ),
    ],
)
def test_what_else_a_launch_tells(text, wanted):
    read = vars(read_deployment(text))
    assert {name: read[name] for name in ("model", *wanted)} == {"model": GEMMA, **wanted}


@pytest.mark.parametrize(
    ("serve", "words"),
    [
        (f"model: {GEMMA}\ndisable-chunked-mm-input: [null]", "is on or off"),
        (f"vllm serve {GEMMA} --max-model-len $LENGTH", "$LENGTH"),
        (f"vllm serve {GEMMA} $EXTRA", "'$EXTRA' in the command"),
        (f"vllm serve {GEMMA} --config prod.yaml", "--config"),
        (f"args:\n- --model={GEMMA}\n- --dtype={{{{ .Values.dtype }}}}", ".Values.dtype"),
        (
            f'L=1\nif [ -n "$BIG" ]; then\n L=9000\nfi\nvllm serve {GEMMA} --max-model-len $L',
            "$L",
        ),
    ],
)
def test_a_flag_that_cannot_be_read_is_no_all_clear(serve, words):
    found = mmlab.diagnose(serve=serve, vllm="0.35.0", gpu="L4")
    assert found.status == "not checked"
    assert words in found.summary


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("c.yaml", "max-model-len: 4096", f"vllm serve {GEMMA} --config c.yaml"),
        ("c.yaml", "enforce-eager: true", f"vllm serve {GEMMA} --config c.yaml"),
        ("body.json", json.dumps(BODY | {"model": GEMMA}), f"curl {URL} --json @body.json"),
    ],
)
def test_a_passed_file_that_a_command_opens_is_no_second_case(
    name, text, command, order, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    case = read_case(list(order([command, name])), forgiving=True)
    assert (case.deployment.model, case.others, case.reading.unread) == (GEMMA, (), ())
    assert case.request or case.deployment.flags()


def test_a_pasted_config_leaves_the_other_commands():
    commands = f"vllm serve {GEMMA} --config c.yaml\nvllm serve {GUARD} --port 8001"
    case = read_case([commands, "max-model-len: 9000"], forgiving=True)
    read = [(one.deployment.model, one.deployment.max_model_len) for one in (case, *case.others)]
    assert read == [(GEMMA, 9000), (GUARD, None)]


def test_a_second_server_in_one_script_is_not_checked():
    script = f"bash -c 'vllm serve {GEMMA} & vllm serve {GUARD} --port 8001; wait'"
    (unread,) = read_case(script, forgiving=True).reading.unread
    assert GUARD in unread


def test_a_quoted_word_is_not_cut_inside_a_secret():
    key = "Zq8vR2mLp4Xw7Tn5Kd3Hs9Yb"
    case = read_case(f"vllm serve {GEMMA} {'x' * 62} {key} --api-key {key}", forgiving=True)
    assert case.reading.unread
    assert key[:8] not in repr(case)


@pytest.mark.parametrize("text", ["Fix this: ```python\nx\n```", "<pre>a &amp; b</pre>", "a <pre>"])
@pytest.mark.parametrize("form", ["BODY", f"curl {URL} --json 'BODY'", "```json\nBODY\n```"])
def test_markup_in_a_prompt_is_the_users_own_text(text, form):
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    request = read_case(form.replace("BODY", body), forgiving=True).request
    assert request.messages[0].parts[0].text == text


def test_work_that_cannot_say_not_checked_refuses_such_a_flag():
    with pytest.raises(mmlab.MmlabError, match="Replace the variable"):
        read_case(serve=f"vllm serve {GEMMA} --max-model-len $LENGTH")


def test_a_command_is_never_run(tmp_path):
    ran = shlex.quote(str(tmp_path / "ran"))
    mmlab.diagnose(f"mkdir {ran}\nA=`mkdir {ran}`\necho a > {ran}\nvllm serve {GEMMA}")
    assert not list(tmp_path.iterdir())


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("part", "code"),
    [
        (url_part("data:video/mp4;base64," + "AAAAIGZ0eXBpc29t" * 8), "media-unreadable"),
        (url_part("/data/photos/cat.jpg"), "media-not-allowed"),
        (url_part("/9j/4AAQSkZJRgAB" * 8), "media-not-allowed"),
        ({"type": "image", "image": "https://example.com/cat.jpg"}, "request-invalid"),
        ({"type": "image_url", "image_url": "https://example.com/cat.jpg"}, "request-invalid"),
        ({"type": "image_url", "url": "https://example.com/cat.jpg"}, "request-invalid"),
        # These only stand in for an image, so they are no fault.
        (url_part("data:image/jpeg;base64," + "/9j/4AAQSkZJRgAB" * 8), "not-checked"),
        (url_part("data:image/png;base64,xxxx"), "not-checked"),
        (url_part("IMAGE_URL"), "not-checked"),
    ],
)
def test_an_image_that_vllm_cannot_take_is_the_cause(part, code):
    body = json.dumps({"model": GEMMA, "messages": [{"role": "user", "content": [part]}]})
    assert mmlab.diagnose(f"curl {URL} --json '{body}'", vllm="0.35.0", gpu="L4").codes == (code,)


def test_a_traceback_that_lost_its_indents_is_no_script():
    text = (
        'File "/opt/vllm/config.py", line 17, in check\nassert "factor" in scaling\nAssertionError'
    )
    found = mmlab.diagnose(f"vllm版本：0.9.2\n\n```\n{text}\n```")
    assert (found.deployment.vllm, found.reading.parts) == ("0.9.2", ("prose", "a log"))


@pytest.mark.parametrize(
    ("gpus", "faults"),
    [
        ("deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1}]}}}", 1),
        ("deploy: {resources: {reservations: {devices: [{device_ids: ['3']}]}}}", 1),
        ("deploy: {resources: {reservations: {devices: [{device_ids: ['0,1']}]}}}", 0),
        ("deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all}]}}}", 0),
        ("resources: {limits: {nvidia.com/gpu: 1}}", 1),
        ("resources: {limits: {nvidia.com/gpu: '2'}}", 0),
    ],
)
def test_a_manifest_needs_as_many_gpus_as_its_command(gpus, faults):
    manifest = (
        "services:\n  vllm:\n    image: vllm/vllm-openai:v0.11.0\n"
        f"    command: --model google/gemma-3-12b-it --tensor-parallel-size 2\n    {gpus}\n"
    )
    errors = mmlab.diagnose(manifest, gpu="H100").errors
    assert [error.code for error in errors] == ["parallel-size"] * faults


def test_a_setting_left_empty_in_a_config_withholds_the_tick():
    config = "model: google/gemma-3-4b-it\nmax-model-len: 8192\ntensor-parallel-size:\n"
    assert "Not checked: the setting 'tensor-parallel-size'" in mmlab.diagnose(config).summary
    by_default = {"model": "google/gemma-3-4b-it", "tensor_parallel_size": None}
    assert mmlab.diagnose(serve=by_default).status == "no fault found"

"""Python scripts give the request and the engine that they would give if they were run."""

import base64
import io
import json
import sys
import types
from unittest import mock

import PIL.Image
import pytest

import mmlab
from mmlab.read.case import read_case

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
CLIENT = "from openai import OpenAI\nclient = OpenAI(base_url='http://localhost:8000/v1')\n"
DRAW = """
import base64, io
from PIL import Image

def data_url(width, height=None):
    picture = Image.new("RGB", (width, height or width), color="red")
    buffer = io.BytesIO()
    picture.save(buffer, format="PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode('utf-8')}"
"""
# Each is self-contained, so the test can run it as well as read it.
RUNNABLE = {
    "names and arithmetic": CLIENT
    + """
MODEL = "google/" + "gemma-3-%db-it" % 4
n, unit = 4, 2**8
messages = [{"role": "system", "content": f"Use {n * unit // 2} words, {{briefly}}."}]
messages.append(dict(role="user", content="{} {name}".format("Hi", name="you").upper()))
messages += [{"role": "assistant", "content": ", ".join(str(i) for i in range(3))}]
client.chat.completions.create(model=MODEL, messages=messages, max_tokens=n * unit - 1)
""",
    "a drawn picture": CLIENT
    + DRAW
    + """
parts = [{"type": "image_url", "image_url": {"url": data_url(*size)}} for size in [(30, 20), (40,)]]
client.chat.completions.create(model="m", messages=[{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}],
                               extra_body={"mm_processor_kwargs": {"do_pan_and_scan": True}})
""",
    "requests in main": """
import json, requests

def ask(text, system=None, **options):
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    for role, said in zip(["user", "assistant", "user"], text.split("|")):
        messages.append({"role": role, "content": said.strip()})
    payload = {"model": "m", "messages": messages, **options}
    payload["top_p"] = 0.5
    return requests.post("http://localhost:8000/v1/chat/completions", data=json.dumps(payload))

def main():
    try:
        ask("a | b | c", temperature=0)
    except OSError:
        pass

if __name__ == "__main__":
    main()
""",
    "a class and a fence in a string": CLIENT
    + '''
class Bot:
    def __init__(self, model):
        self.model, self.client = model, client

    def ask(self, text):
        return self.client.chat.completions.create(model=self.model, messages=[{"role": "user", "content": text}])

Bot("m").ask("""Mend this:
```
ValueError: no
```""")
''',
    "asyncio and defaults": """
import argparse, asyncio, os, openai

async def main(args):
    client = openai.OpenAI()
    client.completions.create(model=os.getenv("NOT_SET_HERE", "m"), prompt=args.text * args.times)

parser = argparse.ArgumentParser()
parser.add_argument("-t", "--text", default="la ")
parser.add_argument("--times", type=int, default=3)
asyncio.run(main(parser.parse_args([])))
""",
}


def really_sent(script):
    openai, requests = mock.MagicMock(), mock.MagicMock()
    with mock.patch.dict(sys.modules, openai=openai, requests=requests):
        exec(script, vars(types.ModuleType("__main__")))
    if requests.post.called:
        return json.loads(requests.post.call_args.kwargs["data"])
    return openai.OpenAI.return_value.mock_calls[0].kwargs


@pytest.mark.parametrize("name", RUNNABLE)
def test_reading_a_script_gives_what_running_it_sends(name):
    read, ran = read_case(RUNNABLE[name]).request, read_case(really_sent(RUNNABLE[name])).request
    assert read.body(str) == ran.body(str)


def diagnose(script, **given):
    return mmlab.diagnose(script, **{"vllm": "0.9.2", "gpu": "A100-SXM4-80GB"} | given)


def create(content, setup="", model=GEMMA):
    call = f"client.chat.completions.create(model='{model}', messages=[{{'role': 'user', 'content': {content}}}])"
    return f"{CLIENT}{setup}\n{call}\n"


FILE = "b64 = base64.b64encode(open('photo.jpg', 'rb').read()).decode()"
PHOTO = "[{'type': 'image_url', 'image_url': {'url': f'data:image/jpeg;base64,{b64}'}}, {'type': 'text', 'text': 'Safe?'}]"


def test_an_image_from_a_file_is_of_unknown_size_and_the_finding_says_for_which():
    found = diagnose(create(PHOTO, FILE, GUARD))
    assert [image.known for image in found.request.images] == [False]
    assert (found.codes[0], found.findings[0].severity) == ("encoder-hang", "warning")
    assert diagnose(create(PHOTO, FILE, GUARD), images="1024x1024").errors


@pytest.mark.parametrize(
    ("picture", "size"),
    [
        ("Image.open('a.jpg').convert('RGB').resize((4000, 3000))", (4000, 3000)),
        ("Image.fromarray(np.random.randint(0, 255, (300, 400, 3), dtype=np.uint8))", (400, 300)),
        ("Image.new('RGB', (64, 64)).crop((0, 0, 8, 8))", (0, 0)),
    ],
)
def test_a_size_is_followed_only_where_it_is_certain(picture, size):
    script = f"llm = LLM('{GEMMA}')\nllm.generate({{'prompt': 'a', 'multi_modal_data': {{'image': {picture}}}}})"
    assert read_case(script).request.images[0].size == size


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (create("question", "question = input()"), "the text of 'question'"),
        (create("[{'type': 'text', 'text': 'a'}, *parts]"), "the part {parts}"),
        (
            create("[{'type': 'image_url', 'image_url': {'url': u}} for u in urls]"),
            "how many items 'urls'",
        ),
        (create("text", "if len(sys.argv) > 1:\n    text = 'a'\nelse:\n    text = 'b'"), "'text'"),
        (f"client.chat.completions.create(model='{GEMMA}', messages=messages)", "the messages in"),
        (create("'a'").replace("}])", "}], **options)"), "**"),
        (f"llm = LLM('{GEMMA}', **settings)", "the settings in **settings"),
        (f"llm = LLM('{GEMMA}', dtype=pick())", "pick()"),
        (f"llm = LLM('{GEMMA}')\nllm.generate(load())", "the prompt 'load()'"),
        (create("'a'") + "requests.post(url, json=load())", "the body {load()}"),
    ],
)
def test_what_only_a_run_could_tell_is_in_the_headline(script, words):
    found = diagnose(script, vllm="0.35.0")
    assert found.status == "not checked"
    assert words in found.summary
    assert found.deployment.model == GEMMA


def test_an_unknown_limit_gives_the_values_for_which_the_fault_holds():
    script = f"""from vllm import LLM
llm = LLM(model="{GUARD}", max_num_batched_tokens=config.batch)
llm.chat([{{"role": "user", "content": [{{"type": "image_pil", "image_pil": Image.new("RGB", (4000, 4000))}}, {{"type": "text", "text": "?"}}]}}])
"""
    finding = diagnose(script).findings[0]
    assert (finding.code, finding.severity) == ("encoder-hang", "warning")
    assert "config.batch, the value of --max-num-batched-tokens, is under 2467" in finding.message


@pytest.mark.parametrize(
    "engine",
    [
        "BATCH = 2048\nllm = LLM(model=NAME, max_num_batched_tokens=BATCH, dtype=torch.bfloat16)",
        "llm = vllm.LLM(NAME, max_num_batched_tokens=2 * 1024, dtype='bfloat16')",
        "given = EngineArgs(model=NAME, max_num_batched_tokens=1 << 11)\nllm = LLM(**asdict(given), dtype='bfloat16')",
        "settings = dict(max_num_batched_tokens=2048)\nsettings.update(dtype='bfloat16')\nLLM(NAME, **settings)",
    ],
)
def test_an_engines_settings(engine):
    script = f"import os\nos.environ['VLLM_USE_V1'] = '1'\nNAME = '{GUARD}'\n{engine}"
    case = read_case(script)
    assert case.deployment.flags() == {"max_num_batched_tokens": 2048, "dtype": "bfloat16"}
    assert (case.deployment.model, case.deployment.offline, case.deployment.use_v1) == (
        GUARD,
        True,
        True,
    )
    assert case.others == ()


def test_a_server_started_from_python():
    script = f"import subprocess\nsubprocess.Popen(['vllm', 'serve', '{GEMMA}', '--max-model-len', str(4 * 1024)])"
    assert read_case(script).deployment.max_model_len == 4096


def test_the_failing_one_of_several_requests_is_found():
    turn = "<start_of_turn>user\\n<start_of_image>{}<end_of_turn>\\n<start_of_turn>model\\n"
    script = f"""llm = LLM("{GEMMA}")
for text in ("What?", "\\nWhat?"):
    llm.generate({{"prompt": "{turn}".format(text), "multi_modal_data": {{"image": photo}}}})
"""
    found = diagnose(script)
    assert [each.code for each in found.errors] == ["newline-merge"]
    assert "number 2" in found.basis.assumptions[0]


def png():
    file = io.BytesIO()
    PIL.Image.new("RGB", (64, 48)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


HEALTHY = [
    create(PHOTO, FILE),
    create(PHOTO, f"b64 = '{png()}'"),
    ">>> " + create("'Hi'").strip().replace("\n\n", "\n").replace("\n", "\n>>> "),
    "!pip install openai\n" + create("'Hi'").replace("'Hi'", "“Hi”"),
    f"""from transformers import AutoProcessor
from vllm import LLM, SamplingParams
llm = LLM(model="{GEMMA}", max_model_len=4096, limit_mm_per_prompt={{"image": 1}})
messages = [{{"role": "user", "content": [{{"type": "image"}}, {{"type": "text", "text": "Describe."}}]}}]
prompt = AutoProcessor.from_pretrained("{GEMMA}").apply_chat_template(messages, tokenize=False)
llm.generate([{{"prompt": prompt, "multi_modal_data": {{"image": Image.open("a.png")}}}}], SamplingParams(max_tokens=8192))
""",
]


@pytest.mark.parametrize("script", HEALTHY)
def test_a_healthy_script_raises_no_alarm(script):
    found = diagnose(script, vllm="0.35.0")
    assert found.request.text
    assert (found.status, found.reading.unread) == ("no fault found", ())


def test_a_video_from_a_file_is_passed_on():
    video = "[{'type': 'video_url', 'video_url': {'url': f'data:video/mp4;base64,{b64}'}}]"
    (clip,) = read_case(create(video, FILE)).request.videos
    assert not clip.known


def test_a_script_is_never_run(tmp_path):
    ran = str(tmp_path / "ran")
    setup = f"import os\nos.mkdir({ran!r})\nopen({ran!r}, 'w')\neval('os.mkdir({ran})')"
    assert diagnose(create("'{0.__class__}'.format('a')", setup)).request.text == "{0.__class__}"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "setup",
    [
        "text = 'a' * 10**12",
        "text = 'a'\n" + "text += text\n" * 60,
        "text = ['a']\n" + "text = [text, text]\n" * 60,
        "for a in range(999):\n for b in range(999):\n  for c in range(999):\n   text = 'a'",
    ],
)
def test_a_script_that_does_too_much_is_refused(setup, monkeypatch):
    monkeypatch.setattr("mmlab.core.limits.SCRIPT_STEPS", 5_000)
    monkeypatch.setattr("mmlab.core.limits.EXPANDED_CHARS", 10**6)
    with pytest.raises(mmlab.MmlabError, match="does too much"):
        diagnose(create("text", setup))


def test_non_breaking_spaces_count_only_within_strings():
    script = "import openai\nif True:\n    openai.completions.create(prompt = 'a b')"
    assert read_case(script.replace(" ", "\xa0")).request.prompt == "a\xa0b"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("add_history(messages)", "not checked"),
        ("helpers.add_history(chat=messages)", "not checked"),
        ("print(messages)", "no fault found"),
        ("logging.info(messages)", "no fault found"),
    ],
)
def test_messages_that_an_imported_function_may_change_are_not_called_healthy(line, status):
    script = (
        f"{CLIENT}import helpers, logging\nfrom helpers import add_history\n"
        f"messages = [{{'role': 'user', 'content': 'Hi'}}]\n{line}\n"
        f"client.chat.completions.create(model={GEMMA!r}, messages=messages)\n"
    )
    assert mmlab.diagnose(script, vllm="0.35.0", gpu="H100").status == status


@pytest.mark.parametrize(
    ("call", "is_refused"),
    [
        ("create(model=M, messages=m, stream_options={'include_usage': True})", True),
        ("stream(model=M, messages=m, stream_options={'include_usage': True})", False),
        ("create(model=M, messages=m, stream=ask(), stream_options={'include_usage': 1})", False),
        ("create(model=M, messages=m, tool_choice='required')", True),
        ("create(model=M, messages=m, tool_choice='required', tools=load())", False),
        ("create(model=M, messages=m, tool_choice='required', **load())", False),
        ("create(model=M, messages=m, temperature=ask(), extra_body={'top_k': -5})", True),
        ("parse(model=M, messages=m, temperature=ask(), response_format=Answer)", False),
    ],
)
def test_a_field_is_not_refused_for_a_value_that_only_a_run_gives(call, is_refused):
    script = f"{CLIENT}M, m = {GEMMA!r}, [{{'role': 'user', 'content': 'Hi'}}]\n"
    found = mmlab.diagnose(f"{script}client.chat.completions.{call}")
    assert ("request-invalid" in found.codes) == is_refused


def test_the_llm_class_refuses_a_part_in_transformers_form():
    messages = [
        {"role": "user", "content": [{"type": "image", "image": "https://a.example/b.png"}]}
    ]
    script = f"from vllm import LLM\nllm = LLM({GEMMA!r})\nllm.chat({messages!r})"
    first = mmlab.diagnose(script, vllm="0.35.0", gpu="H100").findings[0]
    assert (first.code, '"type": "image_url"' in first.fix) == ("request-invalid", True)

"""A sound case, ways to break it in one place, and every function's result for it."""

import json
import shlex
from dataclasses import dataclass, field, replace

import mmlab
from mmlab.core.flags import all_specs, long_flag, parsers
from mmlab.core.releases import RELEASES

MODELS = ("google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B", "Qwen/Qwen2.5-VL-7B-Instruct")
VALUES = ("7", "-1", "0", "3", "90", "0.5", "8k", "auto", '{"image": 0}', "abc", "256", "9999999")
FIELDS = {
    "temperature": (-1, 3, "hot"),
    "top_p": (0, 1.5),
    "n": (0, 2),
    "max_tokens": (0, 10**6),
    "model": ("another-name",),
    "tools": ([], [{"type": "function", "function": {"name": "f"}}]),
    "stream_options": ({"include_usage": True},),
    "mm_processor_kwargs": ({"max_pixels": 3136},),
    "add_special_tokens": (True,),
    "truncate_prompt_tokens": (2,),
}
SIZES = ((1024, 1024), (9000, 9), (8000, 8000), (1, 1), (4032, 3024))
HEADERS = ({}, {"Content-Type": "text/plain"})
TRANSFORMERS = ("4.40.0", "4.53.1", "4.55.0", "5.0.0")


@dataclass(frozen=True)
class Case:
    model: str
    versions: dict
    flags: tuple = ("--max-model-len", "8192")
    variables: tuple = ()
    fields: dict = field(default_factory=dict)
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/json"})
    size: tuple = (640, 480)
    log: str = ""
    changed: str = "server"  # or "body" or "paste": some functions are given only the first two

    @property
    def serve(self):
        return " ".join([*self.variables, shlex.join(["vllm", "serve", self.model, *self.flags])])

    @property
    def body(self):
        image = {"type": "image_url", "image_url": {"url": "{}x{}".format(*self.size)}}
        content = [image, {"type": "text", "text": "What is this?"}]
        return {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
        } | self.fields

    @property
    def paste(self):
        headers = [word for pair in self.headers.items() for word in ("-H", ": ".join(pair))]
        url = "http://localhost:8000/v1/chat/completions"
        curl = shlex.join(["curl", url, *headers, "-d", json.dumps(self.body)])
        return "\n\n".join(f"```\n{block}\n```" for block in (self.serve, curl, self.log) if block)


def sound_case(generator):
    vllm = generator.choice(["0.10.1", "0.11.0", "0.16.0", "0.24.0", "0.35.0"])
    return Case(generator.choice(MODELS), {"vllm": vllm, "gpu": "H100 80GB"})


def _with_flag(case, generator):
    spec = generator.choice(sorted(all_specs().values()))
    value = () if spec.values == "none" else (generator.choice((*spec.choices, *VALUES)),)
    return replace(case, flags=(*case.flags, long_flag(spec.name), *value))


def _with_value(case, generator):
    name = generator.choice(
        [
            "tensor_parallel_size",
            "gpu_memory_utilization",
            "max_model_len",
            "max_num_batched_tokens",
        ]
    )
    return replace(case, flags=(*case.flags, long_flag(name), generator.choice(VALUES)))


def _with_choice(case, generator):
    name = generator.choice(["dtype", "chat_template_content_format", "kv_cache_dtype"])
    choices = {choice for parser in parsers() for choice in parser.specs[name].choices}
    value = generator.choice(sorted(choices))
    return replace(case, flags=(*case.flags, long_flag(name), value))


def _with_field(case, generator):
    name = generator.choice(list(FIELDS))
    return replace(case, fields={name: generator.choice(FIELDS[name])}, changed="body")


def _with_header(case, generator):
    return replace(case, headers=generator.choice(HEADERS), changed="paste")


def _with_size(case, generator):
    return replace(case, size=generator.choice(SIZES))


def _with_version(case, generator):
    other = generator.choice(
        [
            {"vllm": generator.choice(RELEASES).name},
            {"transformers": generator.choice(TRANSFORMERS)},
            {"gpu": generator.choice(["T4", "L4", "RTX 3060"])},
        ]
    )
    return replace(case, versions=case.versions | other)


def break_one_place(case, generator):
    changes = (_with_flag, _with_value, _with_choice, _with_field, _with_header, _with_size)
    return generator.choice((*changes, _with_version))(case, generator)


PIECES = {
    "flag": lambda case, word: replace(case, flags=(*case.flags, f"--{word}", "1")),
    "variable": lambda case, word: replace(case, variables=(f"VLLM_{word.upper()}=1",)),
    "GPU": lambda case, word: replace(case, versions=case.versions | {"gpu": word}),
    "processor setting": lambda case, word: replace(
        case, flags=(*case.flags, "--mm-processor-kwargs", json.dumps({word: 1}))
    ),
    "field": lambda case, word: replace(case, fields={word: 1}, changed="body"),
    "header": lambda case, word: replace(
        case, headers=case.headers | {f"X-{word}": "1"}, changed="paste"
    ),
    "command": lambda case, word: replace(case, log=f"python -m {word} --now", changed="paste"),
}


def results_of(case, folder):
    """By function, the result or the refusal. Each function gets all of the case that it takes."""
    requests = folder / "requests.jsonl"
    requests.write_text(json.dumps(case.body))
    server = {"serve": case.serve} | case.versions
    calls = {
        "diagnose": lambda: mmlab.diagnose(case.paste, **case.versions),
        "tokens": lambda: mmlab.tokens(case.paste, tokenizer="outline", **case.versions),
        "memory": lambda: mmlab.memory(request=case.paste, **case.versions),
    }
    if case.changed != "paste":
        calls["scan"] = lambda: mmlab.scan(requests, progress=False, **server)
    if case.changed == "server":
        calls["budget"] = lambda: mmlab.budget(case.size, text_tokens=20, **server)
    results = {}
    for name, call in calls.items():
        try:
            results[name] = call()
        except mmlab.MmlabError as refusal:
            results[name] = refusal
    return results


def statuses(results):
    return {name: getattr(result, "status", "refused") for name, result in results.items()}

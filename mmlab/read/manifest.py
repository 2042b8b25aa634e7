"""The container that runs vLLM, in compose, Kubernetes, Helm values, KServe or a Dockerfile."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.flags import flag_names
from mmlab.core.gpus import find_gpu
from mmlab.read.flags import Launch, is_flag, keyword_flags, launch_of
from mmlab.read.launch import (
    config_launch,
    container_launch,
    flags_launch,
    is_vllm_image,
    kserve_launch,
    with_image,
)
from mmlab.read.shell import Shell
from mmlab.read.text import parse_value
from mmlab.read.unknown import unknown

_WORD_KEYS = ("entrypoint", "command", "args")
_EXTRA_KEYS = ("extraArgs", "extra_args", "vllmArgs", "extraArguments")
_SETTINGS_KEYS = ("vllmConfig", "engine_kwargs", "engineArgs")
_MODEL_KEYS = ("storageUri", "modelURL", "model_source", "modelId", "uri", "url", "model")
_GPU_KEYS = re.compile(r"gpu\.product|accelerator|gpu[-_]?(?:name|type)|resourceProfile", re.I)
_IMAGE_KEYS = ("image", "imageURL")
_OFFICIAL = "vllm/vllm-openai"


def _mappings(value: Any) -> Iterator[Mapping[Any, Any]]:
    """Outermost first. What runs before the server, or probes it, is no candidate."""
    if isinstance(value, Mapping):
        yield value
        value = [v for k, v in value.items() if not re.search(r"^init|Probe$|^health", str(k))]
    for item in value if isinstance(value, list) else ():
        yield from _mappings(item)


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, (Mapping, bool)) else str(value)


def _shell(container: Mapping[Any, Any], outer: Shell) -> Shell:
    shell = outer.child({}, inherits=False)
    env = container.get("env") or container.get("environment")
    if isinstance(env, Mapping):
        env = [{"name": name, "value": value} for name, value in env.items()]
    for item in env if isinstance(env, list) else ():
        if not isinstance(item, Mapping):
            item = dict(zip(("name", "value"), str(item).split("=", 1), strict=False))
        name, value = str(item.get("name")), item.get("value")
        shell.pass_on({name: shell.expand(f"${name}" if value is None else _text(value))})
    return shell


def _words(value: Any, shell: Shell) -> list[str]:
    """A list's items are single words, though people also write "--flag value" as one."""
    if isinstance(value, Mapping):
        value = [f"--{str(key).lstrip('-')}={_text(item)}" for key, item in value.items()]
    if not isinstance(value, (list, tuple)):
        script = str(value or "").replace("$$", "$")
        return [word for command in shell.run(f": {script}") for word in command.words][1:]
    words = []
    for item in map(_text, value):
        if re.match(r"--[\w.-]+\s", item):
            words += _words(item, shell)
        elif words and re.fullmatch(r"-\w*c", words[-1]):  # a script, which sets its own variables
            words.append(item.replace("$$", "$"))
        else:
            words.append(shell.expand(item))
    return words


def _image(container: Mapping[Any, Any], shell: Shell) -> str:
    image = next((container[key] for key in _IMAGE_KEYS if key in container), container)
    if isinstance(image, Mapping):
        image = f"{image['repository']}:{image.get('tag')}" if "repository" in image else ""
    return shell.expand(str(image))


def _chart_launch(values: Mapping[Any, Any], shell: Shell) -> Launch:
    """Helm charts spell flags as keys, in camel case too, and list the rest as extraArgs."""
    block: Any = next((values[k] for k in _SETTINGS_KEYS if isinstance(values.get(k), Mapping)), {})
    named = {
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(k)).lower(): v
        for k, v in {**values, **block}.items()
    }
    settings = {
        name: value
        for name, value in named.items()
        if name.replace("-", "_") in flag_names() and (name != "model" or isinstance(value, str))
    }
    extra = [
        word for key in _EXTRA_KEYS for word in _words(block.get(key) or values.get(key), shell)
    ]
    typed = flags_launch(extra, "module", shell)
    keyed = launch_of(settings, flags=keyword_flags(settings))
    return replace(
        typed,
        deployment=typed.deployment.over(keyed.deployment),
        flags=keyed.flags + typed.flags,
        unknown=keyed.unknown | typed.unknown,
        problems=keyed.problems | typed.problems,
    )


def _launch(container: Mapping[Any, Any], whole: Any, outer: Shell) -> Launch | None:
    is_chart = any(key in container for key in (*_EXTRA_KEYS, *_SETTINGS_KEYS, "modelURL"))
    is_kserve = "modelFormat" in container or "storageUri" in container
    if not (is_chart or is_kserve or any(key in container for key in _WORD_KEYS)):
        return None
    shell = _shell(container, outer)
    image = _image(container, shell)
    words = [word for key in _WORD_KEYS for word in _words(container.get(key), shell)]
    starts_with_flag = not words or is_flag(words[0])
    if is_chart and not words:
        return with_image(_chart_launch(container, shell), image)
    if starts_with_flag and (is_kserve or "huggingfaceserver" in image):
        return with_image(kserve_launch(words, shell), image)
    image = image or next(filter(is_vllm_image, _images(whole, shell)), _OFFICIAL)
    return container_launch(image, words, shell)


def _images(whole: Any, shell: Shell) -> Iterator[str]:
    return (_image(each, shell) for each in _mappings(whole))


def _completed(launch: Launch, whole: Any) -> Launch:
    """With the model and the GPU that the manifest names outside the container's command."""
    deployment = launch.deployment
    values = [(str(k), v) for each in _mappings(whole) for k, v in each.items() if type(v) is str]
    models = [value for name in _MODEL_KEYS for key, value in values if key == name]
    models = [each for each in models if "/" in each and not each.startswith("http")]
    if models and deployment.model.rstrip("/") in ("", "/mnt/models"):
        model = re.sub(r"^hf://([^:]*).*|^\w+:/(?=/)", lambda found: found[1] or "", models[0])
        deployment = replace(deployment, model=model)
    gpus = (value for key, value in values if _GPU_KEYS.search(key) and find_gpu(value))
    return replace(launch, deployment=replace(deployment, gpu=next(gpus, None)))


def is_config(value: Any) -> bool:
    """Whether it is what `vllm serve --config` takes."""
    if not isinstance(value, Mapping) or any(key in value for key in (*_WORD_KEYS, *_EXTRA_KEYS)):
        return False
    known = [key for key in value if str(key).replace("-", "_") in flag_names()]
    is_nested = isinstance(value.get("model"), Mapping) or "image" in value
    return 2 * len(known) >= len(value) > 0 and not is_nested


def manifest_launches(value: Any, outer: Shell) -> list[Launch]:
    """One for each container that runs vLLM."""
    if is_config(value):
        return [config_launch(value)]
    if isinstance(value, (list, tuple)) and not any(isinstance(each, dict) for each in value[:1]):
        value = {"args": list(value)}
    launches = [launch for each in _mappings(value) if (launch := _launch(each, value, outer))]
    if not launches and isinstance(value, Mapping) and isinstance(value.get("model"), str):
        shell = _shell(value, outer)
        launches = [with_image(_chart_launch(value, shell), _image(value, shell))]
    if not launches:
        raise MmlabError(
            "No container in the manifest starts vLLM by its command or args. Paste the "
            "`vllm serve` line."
        )
    return [_completed(launch, value) for launch in launches]


def without_templates(text: str) -> str:
    """A Helm template's {{ ... }} are values that the paste does not hold."""
    text = re.sub(r"(?m)^[ \t]*\{\{-? *(?:if|else|end|range|with)\b.*\}\} *$", "", text)
    return re.sub(r"\{\{-? *([.\w$][^{}\n]{0,200}?) *-?\}\}", lambda found: unknown(found[1]), text)


def read_dockerfile(text: str) -> dict[str, Any]:
    """Its last stage, as a container."""
    shell, container = Shell(), dict[str, Any]()
    joined = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*#.*\n", "", text))
    for keyword, rest in re.findall(r"(?m)^[ \t]*([A-Z]+)[ \t]+(.*)", joined):
        if keyword == "FROM":
            container = {"image": shell.expand(re.sub(r"^--\S+\s+", "", rest).split(" ")[0])}
        elif keyword in ("ARG", "ENV"):
            words = _words(rest, shell)
            pairs = [word.split("=", 1) for word in words if "=" in word]
            shell.variables |= dict(pairs or ([words] if len(words) == 2 else []))
        elif keyword in ("ENTRYPOINT", "CMD"):
            value = parse_value(rest, keyword) if rest.startswith("[") else rest
            container["entrypoint" if keyword == "ENTRYPOINT" else "command"] = value
    return container | {"env": shell.variables}

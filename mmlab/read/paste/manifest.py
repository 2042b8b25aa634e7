"""Finds vLLM's container in compose, Kubernetes, Helm values, KServe or a Dockerfile."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError
from mmlab.core.flags import all_specs
from mmlab.core.gpus import find_gpu
from mmlab.core.messages import say
from mmlab.read.flags import Launch, is_flag
from mmlab.read.paste.command import config_launch, container_launch, flags_launch, kserve_launch
from mmlab.read.paste.container import OFFICIAL_IMAGE, Container, in_container, is_vllm_image
from mmlab.read.paste.shell import Shell
from mmlab.read.text import parse_value
from mmlab.read.unknown import unknown

_WORD_KEYS = ("entrypoint", "command", "args")
_EXTRA_KEYS = ("extraArgs", "extra_args", "vllmArgs", "extraArguments")
_SETTINGS_KEYS = ("vllmConfig", "engine_kwargs", "engineArgs")
_MODEL_KEYS = ("storageUri", "modelURL", "model_source", "modelId", "uri", "url", "model")
_GPU_KEYS = r"(?i)gpu\.product|accelerator|gpu[-_]?(?:name|type)|resourceProfile"
_MULTI_NODE_KEYS = ("leaderWorkerTemplate", "workerGroupSpecs", "workerSpec", "raySpec")
# The keys of a container that are read, or that cannot change the verdict.
_CONTAINER_KEYS = (
    r"entrypoint|command|args|image\w*|env|environment|ports|expose|network\w*|runtime|gpus|devices"
    r"|deploy|resources|name|container_name|hostname|volume\w*|tmpfs|ipc|shm_size|restart|ulimits"
    r"|healthcheck|\w+Probe|lifecycle|security\w*|cap_add|group_add|privileged|user|labels|logging"
    r"|working_?[dD]ir|depends_on|profiles|tty|stdin\w*|init|extra_hosts|pull_policy|nodeSelector"
    r"|termination\w*|stop_\w+|modelFormat|storageUri"
)


def _mappings(value: Any) -> Iterator[Mapping[Any, Any]]:
    """Yield the mappings, outermost first, but not what runs before the server or probes it."""
    if isinstance(value, Mapping):
        yield value
        value = [v for k, v in value.items() if not re.search(r"^init|Probe$|^health", str(k))]
    for item in value if isinstance(value, list) else ():
        yield from _mappings(item)


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, (Mapping, bool)) else str(value)


def _shell(spec: Mapping[Any, Any], outer: Shell) -> Shell:
    """Return a shell with a container's variables."""
    shell = outer.child({}, inherits=False)
    variables = spec.get("env") or spec.get("environment")
    if isinstance(variables, Mapping):
        variables = [{"name": name, "value": value} for name, value in variables.items()]
    for item in variables if isinstance(variables, list) else ():
        if not isinstance(item, Mapping):
            item = dict(zip(("name", "value"), str(item).split("=", 1), strict=False))
        name, value = str(item.get("name")), item.get("value")
        shell.pass_on({name: shell.expand(f"${name}" if value is None else _text(value))})
    return shell


def _words(value: Any, shell: Shell) -> list[str]:
    """Return a command's words. People also write "--flag value" as one item of a list."""
    if isinstance(value, Mapping):
        value = [f"--{str(key).lstrip('-')}={_text(item)}" for key, item in value.items()]
    if not isinstance(value, (list, tuple)):
        script = str(value or "").replace("$$", "$")
        return [word for command in shell.run(f": {script}") for word in command.words][1:]
    words: list[str] = []
    for item in map(_text, value):
        if re.match(r"--[\w.-]+\s", item):
            words += _words(item, shell)
        elif words and re.fullmatch(r"-\w*c", words[-1]):  # a script, which sets its own variables
            words.append(item.replace("$$", "$"))
        else:
            words.append(shell.expand(item))
    return words


def _image(spec: Mapping[Any, Any], shell: Shell) -> str:
    image = spec.get("image") or spec.get("imageURL") or spec
    if isinstance(image, Mapping):
        image = f"{image['repository']}:{image.get('tag')}" if "repository" in image else ""
    return shell.expand(str(image))


class _Surroundings(NamedTuple):
    """What the whole manifest tells about each of its containers."""

    keys: set[Any]
    vllm_image: str  # for a container that names none of its own


def _gpu_count(spec: Mapping[Any, Any]) -> int | None:
    """Return the number of GPUs that a pod's container or a compose service asks for."""
    for mapping in _mappings([spec.get(key) for key in ("resources", "deploy", "gpus")]):
        count = mapping.get("nvidia.com/gpu", mapping.get("count"))
        if isinstance(mapping.get("device_ids"), list):
            count = ",".join(map(str, mapping["device_ids"])).count(",") + 1
        if re.fullmatch(r"[0-9]{1,3}", str(count)):
            return int(count)
    return None


def _container(spec: Mapping[Any, Any], around: _Surroundings, shell: Shell) -> Container:
    """Return a compose service's container, or a pod's, whose ports a Service maps."""
    image = _image(spec, shell) or around.vllm_image
    unread = [str(key) for key in spec if not re.fullmatch(_CONTAINER_KEYS, str(key))]
    container = Container(image, unread=unread, has_unknown_ports=True)
    # A spec that shows none of its surroundings was probably cut down for the paste.
    if around.keys & {"services", "kind"} and "image" in spec and "ports" in spec:
        devices = _text({key: spec.get(key) for key in ("deploy", "resources")})
        has_gpu_key = bool(spec.keys() & {"runtime", "gpus", "devices"})
        container.has_gpu = has_gpu_key or bool(re.search(r"(?i)gpu|nvidia", devices))
    if around.keys.isdisjoint(_MULTI_NODE_KEYS):
        container.gpu_count = _gpu_count(spec)
    if "services" in around.keys and isinstance(spec.get("ports"), list):
        container.ports, container.has_unknown_ports = {}, False
        for mapping in spec["ports"]:
            container.publish(shell.expand(str(mapping)))
    return container


def _chart_launch(values: Mapping[Any, Any], shell: Shell) -> Launch:
    """Return a Helm chart's launch. Its flags are keys, in camel case too, and extraArgs."""
    block: Any = next((values[k] for k in _SETTINGS_KEYS if isinstance(values.get(k), Mapping)), {})
    settings, unread = {}, []
    for key, value in {**values, **block}.items():
        if value is None:  # how a chart leaves a setting out
            continue
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
        if name.replace("-", "_") in all_specs() and (name != "model" or isinstance(value, str)):
            settings[name] = value
        elif key in block and key not in _EXTRA_KEYS:
            unread.append(str(key))
    extra = [w for key in _EXTRA_KEYS for w in _words(block.get(key) or values.get(key), shell)]
    launch = flags_launch(extra, "module", shell).with_config(config_launch(settings))
    container = Container(_image(values, shell), unread=unread, has_unknown_ports=True)
    return in_container(launch, container)


def _launch(spec: Mapping[Any, Any], around: _Surroundings, outer: Shell) -> Launch | None:
    is_chart = any(key in spec for key in (*_EXTRA_KEYS, *_SETTINGS_KEYS, "modelURL"))
    is_kserve = "modelFormat" in spec or "storageUri" in spec
    if not (is_chart or is_kserve or any(key in spec for key in _WORD_KEYS)):
        return None
    shell = _shell(spec, outer)
    words = [word for key in _WORD_KEYS for word in _words(spec.get(key), shell)]
    if is_chart and not words:
        return _chart_launch(spec, shell)
    container = _container(spec, around, shell)
    starts_with_flag = not words or is_flag(words[0])
    if starts_with_flag and (is_kserve or "huggingfaceserver" in container.image):
        return in_container(kserve_launch(words, shell), container)
    return container_launch(container, words, shell)


def _with_model_and_gpu(launch: Launch, manifest: Any) -> Launch:
    """Return the launch with the model and GPU that the manifest names outside the command."""
    texts = [
        (str(key), value)
        for mapping in _mappings(manifest)
        for key, value in mapping.items()
        if isinstance(value, str)
    ]
    models = [value for name in _MODEL_KEYS for key, value in texts if key == name]
    models = [model for model in models if "/" in model and not model.startswith("http")]
    if models and launch.deployment.model.rstrip("/") in ("", "/mnt/models"):
        model = re.sub(r"^hf://([^:]*).*|^\w+:/(?=/)", lambda url: url[1] or "", models[0])
        launch = launch.with_settings(model=model)
    gpus = (value for key, value in texts if re.search(_GPU_KEYS, key) and find_gpu(value))
    return launch.with_settings(gpu=next(gpus, None))


def _is_config(value: Any) -> bool:
    """Return whether a value is what `vllm serve --config` takes."""
    if not isinstance(value, Mapping) or any(key in value for key in (*_WORD_KEYS, *_EXTRA_KEYS)):
        return False
    known = [key for key in value if str(key).replace("-", "_") in all_specs()]
    is_nested = isinstance(value.get("model"), Mapping) or "image" in value
    return 2 * len(known) >= len(value) > 0 and not is_nested


def manifest_launches(manifest: Any, shell: Shell) -> list[Launch]:
    """Return a launch for each container that runs vLLM."""
    if _is_config(manifest):
        return [config_launch(manifest)]
    if isinstance(manifest, (list, tuple)) and not any(isinstance(i, dict) for i in manifest[:1]):
        manifest = {"args": list(manifest)}
    specs = list(_mappings(manifest))
    images = filter(is_vllm_image, (_image(spec, shell) for spec in specs))
    around = _Surroundings({key for spec in specs for key in spec}, next(images, OFFICIAL_IMAGE))
    launches = [launch for spec in specs if (launch := _launch(spec, around, shell))]
    if not launches and isinstance(manifest, Mapping) and isinstance(manifest.get("model"), str):
        launches = [_chart_launch(manifest, _shell(manifest, shell))]
    if not launches:
        raise MmlabError(say("paste.no-container"))
    return [_with_model_and_gpu(launch, manifest) for launch in launches]


def without_templates(text: str) -> str:
    """Return a Helm template with each {{ ... }} as a value that the paste does not hold."""
    text = re.sub(r"(?m)^[ \t]*\{\{-? *(?:if|else|end|range|with)\b.*\}\} *$", "", text)
    return re.sub(r"\{\{-? *([.\w$][^{}\n]{0,200}?) *-?\}\}", lambda slot: unknown(slot[1]), text)


def read_dockerfile(text: str) -> dict[str, Any]:
    """Return a Dockerfile's last stage as a container's spec."""
    shell, spec, variables = Shell(), dict[str, Any](), dict[str, str]()
    joined = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*#.*\n", "", text))
    for keyword, rest in re.findall(r"(?m)^[ \t]*([A-Z]+)[ \t]+(.*)", joined):
        if keyword == "FROM":
            spec = {"image": shell.expand(re.sub(r"^--\S+\s+", "", rest).split(" ")[0])}
        elif keyword in ("ARG", "ENV"):
            words = _words(rest, shell)
            pairs = [word.split("=", 1) for word in words if "=" in word]
            if not pairs and len(words) == 2:  # ENV NAME value
                pairs = [words]
            assigned = dict(pairs)
            shell.variables |= assigned
            if keyword == "ENV":
                variables |= assigned
        elif keyword in ("ENTRYPOINT", "CMD"):
            value = parse_value(rest, keyword) if rest.startswith("[") else rest
            spec["entrypoint" if keyword == "ENTRYPOINT" else "command"] = value
    return spec | {"env": variables}

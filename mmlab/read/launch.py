"""The launch in a command's words: `vllm serve`, the server's module, a container or a wrapper."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.case import Launcher
from mmlab.core.errors import MmlabError, clip
from mmlab.read.flags import Launch, is_flag, keyword_flags, launch_of, settings_of, split_flags
from mmlab.read.shell import Shell
from mmlab.read.text import parse_yaml
from mmlab.read.unknown import as_template, shown, unknown, unknowns_in

_SHELL_SCRIPT = re.compile(r"vllm\s+serve\s|-m\s+vllm\.|api_server\.py\s")
_SERVER_MODULE = re.compile(
    r"vllm[./]entrypoints[\w./]*(?:api_server|cli[./]main)|.*api_server\.py$"
)
_PROGRAM = re.compile(r"/s?bin/|\.(?:sh|py)$|^(?:(?:ba|z)?sh|python[\d.]*|tail|nvidia-smi|vllm)$")
_ENGINES = ("docker", "podman", "nerdctl")
_ENGINE_SWITCH = re.compile(
    r"-[ditP]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|replace|no-healthcheck"
    r"|publish-all|quiet|oom-kill-disable)"
)
# NVIDIA's images are named by their month.
_NGC_RELEASES = {
    "25.09": "0.10.1.1",
    "25.10": "0.10.2",
    "25.11": "0.11.0",
    "25.12": "0.11.1",
    "26.01": "0.13.0",
}
_KSERVE_NAMES = {"model_id": "model", "model_dir": "model", "model_name": "served_model_name"}
_HARNESS_NAMES = {"pretrained": "model", "model_version": "model", "max_length": "max_model_len"}


def is_vllm_image(image: str) -> bool:
    return "vllm" in image.lower() and not re.search(r"router|lmstack", image)


def with_image(launch: Launch, image: str) -> Launch:
    """The release that an image's tag names."""
    repository, _, tag = image.partition("@")[0].rpartition(":")
    if not is_vllm_image(image) or "/" in tag or not repository:
        return launch
    if repository.endswith("nvidia/vllm") and (release := _NGC_RELEASES.get(tag[:5])):
        note = (
            f"NVIDIA's image {tag} is taken to hold vLLM {release}, to which NVIDIA adds patches."
        )
        launch = replace(launch, assumed=(*launch.assumed, note))
    elif version := re.search(r"(?:^v?|vllm[_-]?v?)(0\.\d+\.\d+(?:\.\d+|\.post\d+|rc\d+)?)", tag):
        release = version[1]
    else:
        return launch
    return replace(launch, deployment=replace(launch.deployment, vllm=release))


def config_launch(config: Any) -> Launch:
    if not isinstance(config, Mapping):
        raise MmlabError("A vLLM config file holds `flag: value` lines.")
    return launch_of(config, flags=keyword_flags(config))


def flags_launch(words: list[str], launcher: Launcher, shell: Shell) -> Launch:
    """From the words after `vllm serve`."""
    flags, bare = split_flags(words)
    settings, unread = settings_of(flags), []
    if bare and bare[0][:1] != "-" and ("model" not in settings or not unknowns_in(bare[0])):
        settings.setdefault("model", bare.pop(0))
    if bare:
        unread.append(f"{clip(shown(' '.join(bare)))} in the command, which is no flag.")
    name = settings.get("config")
    if isinstance(name, str) and (text := shell.read(name)) is not None:
        config = parse_yaml(text)
        if not isinstance(config, dict):
            raise MmlabError(f"{name} should hold `flag: value` lines.")
        del settings["config"]
        settings = config | settings
    launch = launch_of(settings, launcher, flags, shell.server_variables())
    deployment = launch.deployment
    if live := [word for word in map(as_template, bare) if re.fullmatch(r"\$\w+", word)]:
        deployment = replace(deployment, typed_flags=deployment.typed_flags | {"": live})
    return replace(launch, deployment=deployment, unread=tuple(unread))


def _renamed(settings: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in settings.items()}


def kserve_launch(words: list[str], shell: Shell) -> Launch:
    """KServe's Hugging Face server hands the flags that are not its own to vLLM."""
    flags, _ = split_flags(words)
    own = ("backend", "task", "http_port", "grpc_port", "workers", "enable_docs_url")
    settings = {name: value for name, value in settings_of(flags).items() if name not in own}
    return launch_of(_renamed(settings, _KSERVE_NAMES), "other", flags, shell.server_variables())


def _harness_launch(words: list[str], shell: Shell) -> Launch | None:
    """lmms-eval and lm-eval hand --model_args to the LLM class."""
    given = {
        each.spelling.replace("-", "_"): " ".join(each.values) for each in split_flags(words)[0]
    }
    if "vllm" not in given.get("__model", ""):
        return None
    pairs = re.findall(r"(\w+)=(\{[^{}]*\}|[^,]*)", given.get("__model_args", ""))
    settings = _renamed({key: value.strip("'\" ") for key, value in pairs}, _HARNESS_NAMES)
    launch = launch_of(settings, "other", keyword_flags(settings), shell.server_variables())
    return replace(launch, deployment=replace(launch.deployment, offline=True))


def container_launch(image: str, words: list[str], shell: Shell, depth: int = 0) -> Launch | None:
    """`words` are the entry point, if one is set, and its arguments."""
    launch = find_launch(words, shell, depth)
    first = words[0] if words else ""
    # vLLM's own images start the server, so a model or a flag may come first.
    is_model = bool(first) and all(map(is_flag, words[1:2])) and not _PROGRAM.search(first)
    names_model = any(re.fullmatch(r"--model(?:=.*)?", word) for word in words)
    if launch is None and (is_vllm_image(image) or (names_model and not _is_other_server(image))):
        if first == "serve":
            launch = flags_launch(words[1:], "vllm serve", shell)
        elif is_flag(first) or is_model:
            launch = flags_launch(words, "module", shell)
    return launch and with_image(launch, image)


def _is_other_server(image: str) -> bool:
    return bool(re.search(r"sglang|llama\.cpp|ollama|text-generation|lmdeploy|aphrodite", image))


def _run_launch(words: list[str], outer: Shell, depth: int) -> Launch | None:
    """From the words after `docker run`: options, the image, and the container's command."""
    shell, entry, rest = outer.child({}, inherits=False), [], list(reversed(words))
    while rest and (rest[-1].startswith("-") or _is_unknown_options(rest)):
        option, equals, value = rest.pop().partition("=")
        if re.fullmatch(r"-[evp]\S+", option):  # -p8000:8000
            option, value = option[:2], option[2:] + equals + value
        elif rest and not equals and is_flag(option) and not _ENGINE_SWITCH.fullmatch(option):
            value = rest.pop()
        if option in ("-e", "--env"):
            name, equals, text = value.partition("=")
            inherited = outer.variables.get(name, unknown(f"${name}"))
            shell.pass_on({name: text if equals else inherited})
        elif option == "--entrypoint" and value:
            entry = [value]
    if not rest:
        return None
    image = rest.pop()
    return container_launch(image, entry + rest[::-1], shell, depth)


def _is_unknown_options(rest: list[str]) -> bool:
    """As $MOUNTS before the image."""
    return bool(unknowns_in(rest[-1])) and any(map(_is_official_image, rest[:-1]))


def _is_official_image(word: str) -> bool:
    return "vllm/vllm-openai" in word


def _script_launch(script: str, shell: Shell, depth: int) -> Launch | None:
    for command in shell.run(script):
        shell.pass_on(command.variables)
        if launch := find_launch(command.words, shell, depth + 1):
            return launch
    return None


def find_launch(words: list[str], shell: Shell, depth: int = 0) -> Launch | None:
    """None for a command that starts no vLLM. Wrappers such as nohup or srun may come first."""
    for at, word in enumerate(words):
        following = words[at + 1 : at + 2]
        if pair := re.fullmatch(r"([A-Z][A-Z\d_]*)=(\S*)", word):  # after env or sudo
            shell.pass_on({pair[1]: pair[2]})
        elif word.endswith((*_ENGINES, "container")) and following in (["run"], ["create"]):
            return _run_launch(words[at + 2 :], shell, depth + 1) if depth < 4 else None
        elif word.endswith("vllm") and following == ["serve"]:
            return flags_launch(words[at + 2 :], "vllm serve", shell)
        elif _SHELL_SCRIPT.search(word):  # bash -c "vllm serve ..."
            is_one_line = any(map(is_flag, words[at + 1 :]))  # a list's item, "vllm serve NAME"
            if is_one_line and depth < 4:
                return find_launch([*word.split(), *words[at + 1 :]], shell, depth + 1)
            return _script_launch(word, shell, depth) if depth < 4 else None
        elif _SERVER_MODULE.match(word):
            start = at + 2 if following == ["serve"] else at + 1
            return flags_launch(words[start:], "module", shell)
        elif word == "huggingfaceserver":
            return kserve_launch(words[at + 1 :], shell)
        elif re.search(r"\blm(?:ms)?[_-]eval$", word):
            return _harness_launch(words[at + 1 :], shell)
    return None

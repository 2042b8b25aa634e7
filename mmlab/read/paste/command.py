"""Finds the launch in a command: `vllm serve`, the server's module, a container or a wrapper."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.case import Launcher
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import finding
from mmlab.core.messages import say
from mmlab.core.secrets import HIDDEN
from mmlab.read.flags import Launch, is_flag, keyword_flags, launch_of, settings_of, split_flags
from mmlab.read.paste.container import Container, in_container, is_vllm_image, read_run_options
from mmlab.read.paste.dialects import slip_findings
from mmlab.read.paste.shell import Command, Shell
from mmlab.read.text import parse_yaml
from mmlab.read.unknown import as_template, unknowns_in

_DEEPEST = 4  # of shells and containers within one another
_SHELL_SCRIPT = r"vllm\s+serve\s|-m\s+vllm\.|api_server\.py\s"
_SERVER_MODULE = r"vllm[./]entrypoints[\w./]*(?:api_server|cli[./]main)|.*api_server\.py$"
_PROGRAM = r"/s?bin/|\.(?:sh|py)$|^(?:(?:ba|z)?sh|python[\d.]*|tail|nvidia-smi|vllm)$"
_OTHER_SERVERS = r"sglang|llama\.cpp|ollama|text-generation|lmdeploy|aphrodite"
_CONTAINER_ENGINES = ("docker", "podman", "nerdctl", "container")
# Words that may come before vLLM's own, and change nothing that it sees.
_HARMLESS_WRAPPERS = (
    r"(?:(?:\S*/)?(?:sudo(?: -E)?|time|nohup|exec|env|setsid|uvx|(?:uv|poetry|pipenv) run|docker"
    r"|conda run(?: -n \S+| --no-capture-output)*|python[\d.]*(?: -u)?(?: -m)?"
    r"|(?:ba|z)?sh(?: -[a-z]+)*) )*"
)
_KSERVE_NAMES = {"model_id": "model", "model_dir": "model", "model_name": "served_model_name"}
_KSERVE_ONLY = ("task", "http_port", "grpc_port", "workers", "enable_docs_url")
_HARNESS_NAMES = {"pretrained": "model", "model_version": "model", "max_length": "max_model_len"}


def config_launch(config: Any) -> Launch:
    if not isinstance(config, Mapping):
        raise MmlabError(say("paste.bad-config"))
    launch = replace(launch_of(config, flags=keyword_flags(config)), is_config=True)
    # vLLM passes an empty value on as the word None, which only some flags take.
    empty = (clip(key) for key, value in config.items() if value is None)
    return launch.adding(unread=[say("paste.empty-setting", key=key) for key in empty])


def _with_bare_words(launch: Launch, words: list[str], shell: Shell) -> Launch:
    """Return the launch with the words that belong to no flag, such as $EXTRA_ARGS."""
    if f"-{HIDDEN}" in words:
        fix = say("paste.dashed-key-fix")
        refused = finding("flag-refused", say("paste.dashed-key"), fix=fix, outcome="error")
        launch = launch.adding(findings=[refused])
        words = [word for word in words if word != f"-{HIDDEN}"]
    if variables := [word for word in map(as_template, words) if re.fullmatch(r"\$\w+", word)]:
        launch = launch.with_settings(typed_flags=launch.deployment.typed_flags | {"": variables})
    if not words:
        return launch
    return launch.adding(unread=[say("paste.bare-words", words=shell.quote(" ".join(words)))])


def flags_launch(words: list[str], launcher: Launcher, shell: Shell) -> Launch:
    """Return the launch for the words after `vllm serve`."""
    flags, bare = split_flags(words)
    settings = settings_of(flags)
    if bare and bare[0][:1] != "-" and ("model" not in settings or not unknowns_in(bare[0])):
        settings.setdefault("model", bare.pop(0))
    launch = launch_of(settings, launcher, flags, shell.server_variables())
    name = settings.get("config")
    if isinstance(name, str) and (text := shell.read(name)) is not None:
        launch = launch.with_config(config_launch(parse_yaml(text)))
    return _with_bare_words(launch, bare, shell)


def _renamed(settings: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in settings.items()}


def kserve_launch(words: list[str], shell: Shell) -> Launch:
    """Return the launch of KServe's Hugging Face server, which hands other flags on to vLLM."""
    flags, bare = split_flags(words)
    settings = {
        name: value for name, value in settings_of(flags).items() if name not in _KSERVE_ONLY
    }
    if (backend := settings.pop("backend", "vllm")) not in ("vllm", "auto"):
        bare.append(f"--backend={backend}")
    launch = launch_of(_renamed(settings, _KSERVE_NAMES), "other", flags, shell.server_variables())
    return _with_bare_words(launch, bare, shell)


def _harness_launch(words: list[str], shell: Shell) -> Launch | None:
    """Return the launch of lmms-eval or lm-eval, which hand --model_args to the LLM class."""
    flags, _ = split_flags(words)
    given = {flag.spelling.lstrip("-").replace("-", "_"): " ".join(flag.values) for flag in flags}
    if "vllm" not in given.get("model", ""):
        return None
    pairs = re.findall(r"(\w+)=(\{[^{}]*\}|[^,]*)", given.get("model_args", ""))
    settings = _renamed({key: value.strip("'\" ") for key, value in pairs}, _HARNESS_NAMES)
    launch = launch_of(settings, "other", keyword_flags(settings), shell.server_variables())
    return launch.with_settings(offline=True)


def container_launch(
    container: Container, words: list[str], shell: Shell, depth: int = 0
) -> Launch | None:
    """Return the launch in a container. `words` are its entry point, if set, and its arguments."""
    launch = find_launch(words, shell, depth)
    first, image = words[0] if words else "", container.image
    names_model = any(re.fullmatch(r"--model(?:=.*)?", word) for word in words)
    # vLLM's own images start the server, so a model or a flag may come first.
    starts_vllm = is_vllm_image(image) or (names_model and not re.search(_OTHER_SERVERS, image))
    if launch is None and starts_vllm:
        is_model = bool(first) and all(map(is_flag, words[1:2])) and not re.search(_PROGRAM, first)
        if first == "serve":
            launch = flags_launch(words[1:], "vllm serve", shell)
        elif is_flag(first) or is_model:
            launch = flags_launch(words, "module", shell)
    return in_container(launch, container) if launch else None


def command_launch(command: Command, shell: Shell, depth: int = 0) -> Launch | None:
    """Return the launch in a shell's command, with a finding for each slip in how it was typed."""
    launch = find_launch(command.words, shell.child(command.variables), depth)
    return launch.adding(findings=slip_findings(command.slips, "flag-refused")) if launch else None


def _script_launch(script: str, shell: Shell, depth: int) -> Launch | None:
    """Return the first launch in the script of `bash -c`, with its other commands as unread."""
    launch, unread = None, []
    for command in shell.run(script):
        if launch is None and (launch := command_launch(command, shell, depth)):
            continue
        if not command.cannot_matter:
            line = shell.quote(" ".join(command.words))
            unread.append(say("paste.unknown-command", command=line))
    return launch.adding(unread=unread) if launch else None


def _launch_at(word: str, rest: list[str], shell: Shell, depth: int) -> Launch | None:
    """Return the launch that begins with this word."""
    if word.endswith(_CONTAINER_ENGINES) and rest[:1] in (["run"], ["create"]):
        return container_launch(*read_run_options(rest[1:], shell), depth)
    if word.endswith("vllm") and rest[:1] == ["serve"]:
        return flags_launch(rest[1:], "vllm serve", shell)
    if re.search(_SHELL_SCRIPT, word):
        if any(map(is_flag, rest)):  # a list whose first item is "vllm serve NAME"
            return find_launch([*word.split(), *rest], shell, depth)
        return _script_launch(word, shell, depth)
    if re.match(_SERVER_MODULE, word):
        return flags_launch(rest[1:] if rest[:1] == ["serve"] else rest, "module", shell)
    if word == "huggingfaceserver":
        return kserve_launch(rest, shell)
    return _harness_launch(rest, shell) if re.search(r"\blm(?:ms)?[_-]eval$", word) else None


def find_launch(words: list[str], shell: Shell, depth: int = 0) -> Launch | None:
    """Return the launch in a command's words, or None. Wrappers such as nohup may come first."""
    if depth > _DEEPEST:
        return None
    wrappers: list[str] = []
    for index, word in enumerate(words[:200]):
        if pair := re.fullmatch(r"([A-Z][A-Z\d_]*)=(\S*)", word):  # after env or sudo
            shell.pass_on({pair[1]: pair[2]})
        elif launch := _launch_at(word, words[index + 1 :], shell, depth + 1):
            if re.fullmatch(_HARMLESS_WRAPPERS, "".join(f"{wrapper} " for wrapper in wrappers)):
                return launch
            note = say("paste.unknown-wrapper", wrapper=shell.quote(" ".join(wrappers)))
            return launch.adding(unread=[note])
        elif word.endswith(_CONTAINER_ENGINES) and words[index + 1 : index + 2] == ["run"]:
            return None
        else:
            wrappers.append(word)
    return None

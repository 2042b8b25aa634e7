"""Finds the launch in a command: `vllm serve`, the server's module, a container or a wrapper."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core.case import Launcher
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import join, say
from mmlab.core.secrets import HIDDEN
from mmlab.read.flags import Launch, is_flag, keyword_flags, launch_of, settings_of, split_flags
from mmlab.read.paste.dialects import slip_findings
from mmlab.read.paste.shell import Command, Shell
from mmlab.read.text import parse_yaml
from mmlab.read.unknown import as_template, shown, unknown, unknowns_in

OFFICIAL_IMAGE = "vllm/vllm-openai"
_SWITCH = re.compile(
    r"-[ditP]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|replace|no-healthcheck"
    r"|publish-all|quiet|oom-kill-disable)"
)
_HARMLESS_OPTION = re.compile(
    r"-[vwuhl]|--(?:volume|mount|tmpfs|name|ipc|shm-size|restart|ulimit|workdir|user|hostname|label"
    r"|cap-add|security-opt|group-add|pull|add-host|dns|log-\w+|health-[\w-]+|expose|stop-\w+|pid)"
)
# NVIDIA's images are named by their month.
_NGC_RELEASES = {
    "25.09": "0.10.1.1",
    "25.10": "0.10.2",
    "25.11": "0.11.0",
    "25.12": "0.11.1",
    "26.01": "0.13.0",
}


@dataclass
class Container:
    image: str = ""
    has_gpu: bool | None = None  # None where the paste does not show all of the container
    gpu_count: int | None = None
    ports: dict[int, int] | None = None  # from the host's to its own; None on the host's network
    has_unknown_ports: bool = False
    unread: list[str] = field(default_factory=list)  # options and keys

    def publish(self, mapping: str) -> None:
        """Add a mapping such as 8001:8000 or 127.0.0.1:8001:8000/tcp."""
        ports = re.fullmatch(r"(?:[\d.]+:)?(\d{1,5}):(\d{1,5})(?:/tcp)?", mapping)
        if ports and self.ports is not None:
            self.ports[int(ports[1])] = int(ports[2])
        self.has_unknown_ports |= not ports and self.ports is not None

    def take_option(self, option: str, value: str) -> None:
        """Note one option of `docker run`."""
        if option in ("-p", "--publish"):
            self.publish(value)
        elif option in ("--network", "--net") and value == "host":
            self.ports = None
        elif option in ("--network", "--net", "--publish-all") or re.fullmatch(r"-\w*P\w*", option):
            self.has_unknown_ports = True
        elif option in ("--gpus", "--runtime", "--device"):
            self.has_gpu = True
            if listed := re.fullmatch(r'"?(?:device=(\d+(?:,\d+)*)|(\d{1,3}))"?', value):
                self.gpu_count = listed[1].count(",") + 1 if listed[1] else int(listed[2])
        elif not _SWITCH.fullmatch(option) and not _HARMLESS_OPTION.fullmatch(option):
            self.unread.append(option)
            if unknowns_in(option):  # such as $DOCKER_OPTIONS
                self.has_gpu, self.has_unknown_ports = self.has_gpu or None, True


def is_vllm_image(image: str) -> bool:
    return "vllm" in image.lower() and not re.search(r"router|lmstack", image)


def read_run_options(words: list[str], outer: Shell) -> tuple[Container, list[str], Shell]:
    """Return the container of `docker run`, its command, and a shell with its variables."""
    container = Container(has_gpu=False, ports={})
    shell, entry_point, rest = outer.child({}, inherits=False), [], list(reversed(words))

    def is_option_next() -> bool:
        is_before_image = unknowns_in(rest[-1]) and any(OFFICIAL_IMAGE in w for w in rest[:-1])
        return rest[-1].startswith("-") or bool(is_before_image)

    while rest and is_option_next():
        option, equals, value = rest.pop().partition("=")
        if re.fullmatch(r"-[evp]\S+", option):  # -p8000:8000
            option, value = option[:2], option[2:] + equals + value
        elif rest and not equals and is_flag(option) and not _SWITCH.fullmatch(option):
            value = rest.pop()
        if option in ("-e", "--env"):
            name, equals, text = value.partition("=")
            shell.pass_on(
                {name: text if equals else outer.variables.get(name, unknown(f"${name}"))}
            )
        elif option == "--entrypoint":
            entry_point = [value] if value else []
        else:
            container.take_option(option, value)
    container.image = rest.pop() if rest else ""
    return container, entry_point + rest[::-1], shell


def _with_release(launch: Launch, image: str) -> Launch:
    """Return the launch with the release that the image's tag names."""
    repository, _, tag = image.partition("@")[0].rpartition(":")
    if not is_vllm_image(image) or "/" in tag or not repository:
        return launch
    if repository.endswith("nvidia/vllm") and (release := _NGC_RELEASES.get(tag[:5])):
        note = say("paste.nvidia-image", tag=tag, release=release)
        return launch.with_settings(vllm=release).adding(assumed=[note])
    version = re.search(r"(?:^v?|vllm[_-]?v?)(0\.\d+\.\d+(?:\.\d+|\.post\d+|rc\d+)?)", tag)
    return launch.with_settings(vllm=version[1]) if version else launch


def _number(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"[0-9]{1,5}", str(value)) else None


def server_port(launch: Launch) -> int | None:
    """Return the port on which the server listens, or None if the paste does not hold it."""
    if "port" in launch.deployment.typed_flags:
        return None
    return _number(launch.deployment.other_flags.get("port", 8000))


def _gpu_findings(launch: Launch, container: Container) -> list[Finding]:
    flags = launch.deployment.other_flags
    if container.has_gpu is False and not re.search(r"cpu|tpu", container.image):
        fix = say("paste.no-gpu-fix")
        return [finding("gpu-unavailable", say("paste.no-gpu"), "warning", fix=fix)]
    sizes = (flags.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline"))
    needed = math.prod(_number(size) or 1 for size in sizes)
    has_other_nodes = flags.keys() & {"nnodes", "distributed_executor_backend"}
    if container.gpu_count and needed > container.gpu_count and not has_other_nodes:
        message = say("paste.few-gpus", needed=needed, given=container.gpu_count)
        return [finding("parallel-size", message, fix=say("paste.few-gpus-fix"), outcome="error")]
    return []


def _port_findings(launch: Launch, container: Container) -> list[Finding]:
    port = server_port(launch)
    if container.ports is None or container.has_unknown_ports or launch.deployment.offline:
        return []
    if port and port not in container.ports.values():
        message, fix = say("paste.no-port", port=port), say("paste.no-port-fix", port=port)
    elif launch.deployment.other_flags.get("host") in ("localhost", "127.0.0.1"):
        message, fix = say("paste.container-loopback"), say("paste.container-loopback-fix")
    else:
        return []
    return [finding("server-unreachable", message, "warning", fix=fix)]


def in_container(launch: Launch, container: Container) -> Launch:
    """Return the launch with all that its container adds to it."""
    launch = _with_release(launch, container.image)
    launch = launch.adding(
        findings=[*_gpu_findings(launch, container), *_port_findings(launch, container)]
    )
    if container.unread:
        options = join((clip(shown(option), 40) for option in container.unread[:5]), ", ")
        launch = launch.adding(unread=[say("paste.container-options", options=options)])
    return replace(
        launch, published_ports=container.ports, has_unknown_ports=container.has_unknown_ports
    )


_DEEPEST = 4  # of shells and containers within one another
_SHELL_SCRIPT = re.compile(r"vllm\s+serve\s|-m\s+vllm\.|api_server\.py\s")
_SERVER_MODULE = re.compile(
    r"vllm[./]entrypoints[\w./]*(?:api_server|cli[./]main)|.*api_server\.py$"
)
_PROGRAM = re.compile(r"/s?bin/|\.(?:sh|py)$|^(?:(?:ba|z)?sh|python[\d.]*|tail|nvidia-smi|vllm)$")
_OTHER_SERVERS = re.compile(r"sglang|llama\.cpp|ollama|text-generation|lmdeploy|aphrodite")
_CONTAINER_ENGINES = ("docker", "podman", "nerdctl", "container")
# Words that may come before vLLM's own, and change nothing that it sees.
_HARMLESS_WRAPPERS = re.compile(
    r"(?:(?:\S*/)?(?:sudo(?: -E)?|time|nohup|exec|env|setsid|uvx|(?:uv|poetry|pipenv) run|docker"
    r"|conda run(?: -n \S+| --no-capture-output)*|python[\d.]*(?: -u)?(?: -m)?"
    r"|(?:ba|z)?sh(?: -[a-z]+)*) )*"
)
_KSERVE_NAMES = {"model_id": "model", "model_dir": "model", "model_name": "served_model_name"}
_KSERVE_OWN = ("task", "http_port", "grpc_port", "workers", "enable_docs_url")
_HARNESS_NAMES = {"pretrained": "model", "model_version": "model", "max_length": "max_model_len"}


def config_launch(config: Any) -> Launch:
    if not isinstance(config, Mapping):
        raise MmlabError(say("paste.bad-config"))
    return replace(launch_of(config, flags=keyword_flags(config)), is_config=True)


def _with_bare_words(launch: Launch, words: list[str], shell: Shell) -> Launch:
    """Return the launch with the words that belong to no flag, such as $EXTRA_ARGS."""
    if f"-{HIDDEN}" in words:
        fix = say("paste.dashed-key-fix")
        refused = finding("flag-refused", say("paste.dashed-key"), fix=fix, outcome="error")
        launch, words = launch.adding(findings=[refused]), [w for w in words if w != f"-{HIDDEN}"]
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
        name: value for name, value in settings_of(flags).items() if name not in _KSERVE_OWN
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
    if launch is None and (
        is_vllm_image(image) or (names_model and not _OTHER_SERVERS.search(image))
    ):
        is_model = bool(first) and all(map(is_flag, words[1:2])) and not _PROGRAM.search(first)
        if first == "serve":
            launch = flags_launch(words[1:], "vllm serve", shell)
        elif is_flag(first) or is_model:
            launch = flags_launch(words, "module", shell)
    return launch and in_container(launch, container)


def command_launch(command: Command, shell: Shell, depth: int = 0) -> Launch | None:
    """Return the launch in a shell's command, with a finding for each slip in how it was typed."""
    launch = find_launch(command.words, shell.child(command.variables), depth)
    return launch and launch.adding(findings=slip_findings(command.slips, "flag-refused"))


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
    if _SHELL_SCRIPT.search(word):
        if any(map(is_flag, rest)):  # a list whose first item is "vllm serve NAME"
            return find_launch([*word.split(), *rest], shell, depth)
        return _script_launch(word, shell, depth)
    if _SERVER_MODULE.match(word):
        return flags_launch(rest[1:] if rest[:1] == ["serve"] else rest, "module", shell)
    if word == "huggingfaceserver":
        return kserve_launch(rest, shell)
    return _harness_launch(rest, shell) if re.search(r"\blm(?:ms)?[_-]eval$", word) else None


def find_launch(words: list[str], shell: Shell, depth: int = 0) -> Launch | None:
    """Return the launch in a command's words, or None. Wrappers such as nohup may come first."""
    wrappers: list[str] = []
    for index, word in enumerate(words[:200] if depth <= _DEEPEST else ()):
        if pair := re.fullmatch(r"([A-Z][A-Z\d_]*)=(\S*)", word):  # after env or sudo
            shell.pass_on({pair[1]: pair[2]})
        elif launch := _launch_at(word, words[index + 1 :], shell, depth + 1):
            if _HARMLESS_WRAPPERS.fullmatch("".join(f"{wrapper} " for wrapper in wrappers)):
                return launch
            note = say("paste.unknown-wrapper", wrapper=shell.quote(" ".join(wrappers)))
            return launch.adding(unread=[note])
        elif word.endswith(_CONTAINER_ENGINES) and words[index + 1 : index + 2] == ["run"]:
            return None
        else:
            wrappers.append(word)
    return None

"""Reads a container's image, GPUs and ports, and finds those that do not suit its server."""

import math
import re
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from mmlab.core.errors import clip
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import join, say
from mmlab.read.flags import Launch, is_flag
from mmlab.read.paste.shell import Shell
from mmlab.read.unknown import shown, unknown, unknowns_in

OFFICIAL_IMAGE = "vllm/vllm-openai"
_SWITCH = (
    r"-[ditP]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|replace|no-healthcheck"
    r"|publish-all|quiet|oom-kill-disable)"
)
_HARMLESS_OPTION = (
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
        if self.ports is None:
            return
        if ports := re.fullmatch(r"(?:[\d.]+:)?(\d{1,5}):(\d{1,5})(?:/tcp)?", mapping):
            self.ports[int(ports[1])] = int(ports[2])
        else:
            self.has_unknown_ports = True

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
        elif not re.fullmatch(_SWITCH, option) and not re.fullmatch(_HARMLESS_OPTION, option):
            self.unread.append(option)
            if unknowns_in(option):  # such as $DOCKER_OPTIONS
                self.has_gpu = True if self.has_gpu else None
                self.has_unknown_ports = True


def is_vllm_image(image: str) -> bool:
    return "vllm" in image.lower() and not re.search(r"router|lmstack", image)


def _starts_with_option(words: deque[str]) -> bool:
    """Return whether the next word is an option, or a variable that comes before the image."""
    if unknowns_in(words[0]) and any(OFFICIAL_IMAGE in word for word in islice(words, 1, None)):
        return True
    return words[0].startswith("-")


def read_run_options(words: list[str], outer: Shell) -> tuple[Container, list[str], Shell]:
    """Return the container of `docker run`, its command, and a shell with its variables."""
    container = Container(has_gpu=False, ports={})
    shell, entry_point, rest = outer.child({}, inherits=False), [], deque(words)
    while rest and _starts_with_option(rest):
        option, equals, value = rest.popleft().partition("=")
        if re.fullmatch(r"-[evp]\S+", option):  # -p8000:8000
            option, value = option[:2], option[2:] + equals + value
        elif rest and not equals and is_flag(option) and not re.fullmatch(_SWITCH, option):
            value = rest.popleft()
        if option in ("-e", "--env"):
            name, equals, text = value.partition("=")
            inherited = outer.variables.get(name, unknown(f"${name}"))
            shell.pass_on({name: text if equals else inherited})
        elif option == "--entrypoint":
            entry_point = [value] if value else []
        else:
            container.take_option(option, value)
    container.image = rest.popleft() if rest else ""
    return container, [*entry_point, *rest], shell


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

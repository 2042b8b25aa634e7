"""The commands' arguments."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import mmlab
from mmlab.cli import commands
from mmlab.core.errors import MmlabError
from mmlab.core.finding import SYMPTOMS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MmlabError(f"{message}. See `{self.prog} --help`.")


def _version_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm", metavar="V", help="the vLLM release (default: the newest known)")
    parser.add_argument("--transformers", metavar="V", help="the transformers release")
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run the processor code in the model's repository",
    )


def _deployment_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--serve", metavar="COMMAND", help="the vllm serve command, or a YAML file")
    parser.add_argument("--model", help="if no other input names it, or to use a local folder")
    _version_flags(parser)
    parser.add_argument("--gpu", metavar="NAME", help="as nvidia-smi names it")


def _case_flags(parser: argparse.ArgumentParser, needs_request: bool = True) -> None:
    what = "a paste: a request, script, command, manifest, log or issue, as a file or text, or -"
    parser.add_argument(
        "request", nargs="+" if needs_request else "*", metavar="REQUEST", help=what
    )
    _deployment_flags(parser)
    add = parser.add_argument
    add("--log", action="append", metavar="FILE", help="a log, a traceback or collect_env's output")
    add(
        "--image",
        dest="images",
        action="append",
        metavar="SIZE_OR_FILE",
        help="for each image or video that is only a URL",
    )
    add("--fetch", action="store_true", help="download the images that are only URLs")
    add("--report", metavar="FILE", help="write a bug report: .md .py .ipynb .html .json or .zip")
    add("--keep-text", action="store_true", help="keep the prompt's text in the report")
    add("--keep-images", action="store_true", help="keep the real images in the report")
    add("--standalone", action="store_true", help="put mmlab inside the report's notebook")
    add("--shrink", action="store_true", help="report the smallest request that still fails")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mmlab", description="What will vLLM do with this request, and why?")
    parser.add_argument("--version", action="version", version=f"mmlab {mmlab.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Any], commands.Answer]) -> argparse.ArgumentParser:
        added = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        added.add_argument("--json", action="store_true", help="print one JSON value")
        added.set_defaults(run=run)
        return added

    cost = command(commands.cost)
    cost.add_argument("model", help="a hub id, a short name or a folder")
    cost.add_argument(
        "images",
        nargs="+",
        metavar="SIZE_OR_FILE",
        help="4000x3000, a video's 1280x720x32, or a file",
    )
    cost.add_argument("--mm-processor-kwargs", metavar="JSON")
    cost.add_argument("--media-io-kwargs", metavar="JSON", help="how vLLM samples a video file")
    _version_flags(cost)

    outputs = command(commands.outputs)
    outputs.add_argument("file", help="JSON Lines with text, and finish_reason where known")

    diagnose = command(commands.diagnose)
    diagnose.usage = "mmlab diagnose [PASTE ...] [options]"
    _case_flags(diagnose, needs_request=False)
    diagnose.add_argument("--symptom", choices=SYMPTOMS, help="what you see, to rank the findings")

    verify = command(commands.verify)
    _case_flags(verify)
    verify.add_argument("--patched", action="store_true", help="apply the Gemma 3 newline patch")

    bisect = command(commands.bisect)
    _case_flags(bisect)
    bisect.add_argument("--first", metavar="V", help="the oldest release to try")
    bisect.add_argument("--last", metavar="V", help="the newest release to try")

    probe = command(commands.probe)
    add = probe.add_argument
    add("url", metavar="URL", help="of your own server, such as http://localhost:8000")
    add("request", nargs="?", metavar="REQUEST", help="a request that you suspect, or -")
    add("--model", help="the served name, if the URL has several models")
    add("--api-key", metavar="KEY", help="or set VLLM_API_KEY, which other users cannot see")
    add("--serve", metavar="COMMAND", help="the server's command, to calculate REQUEST exactly")
    add("--gpu", metavar="NAME", help="the server's GPU, for the same reason")
    add("--image", dest="images", action="append", metavar="SIZE_OR_FILE", help="for an image URL")
    add("--send", action="store_true", help="send REQUEST even if it may hang the server")
    add("--seconds", type=float, default=5, metavar="S", help="how long to read /metrics")
    add("--timeout", type=float, metavar="S", help="how long to wait for a token (default: 30)")
    add("--plot", metavar="PNG", help="draw the counters")
    add("--report", metavar="FILE", help="write a bug report: .md .ipynb .html .json or .zip")
    add("--keep-text", action="store_true", help="keep the prompt's text in the report")
    add("--keep-images", action="store_true", help="keep the real images in the report")
    add("--standalone", action="store_true", help="put mmlab inside the report's notebook")
    probe.set_defaults(shrink=False)

    scan = command(commands.scan)
    scan.add_argument("source", help="a folder of images or videos, or JSON Lines of requests")
    _deployment_flags(scan)
    what = "list what an upgrade from this release changes, and exit 1 only for a new fault"
    scan.add_argument("--from", dest="from_vllm", metavar="V", help=what)
    what = "one size for all images that are only URLs"
    scan.add_argument("--image", dest="images", action="append", metavar="SIZE_OR_FILE", help=what)
    scan.add_argument("--sizes", metavar="CSV", help="rows of URL,WIDTH,HEIGHT")
    scan.add_argument("--fetch", action="store_true", help="download the images that are only URLs")
    scan.add_argument("--text-tokens", type=int, default=100, metavar="N", help="beside each image")
    scan.add_argument("--csv", metavar="FILE", help="write one row for each item")
    scan.add_argument("--plot", metavar="PNG", help="draw the cost, or with --from the changes")

    memory = command(commands.memory)
    what = "a request, JSON Lines of requests or a folder of images, to count how many run at once"
    memory.add_argument("request", nargs="?", metavar="REQUESTS", help=what)
    _deployment_flags(memory)
    memory.add_argument("--log", metavar="FILE", help="a start-up log, for exact figures")
    memory.add_argument("--image", dest="images", action="append", metavar="SIZE_OR_FILE")
    memory.add_argument("--text-tokens", type=int, default=100, metavar="N", help="beside --image")
    memory.add_argument("--plot", metavar="PNG", help="draw the memory and the requests at once")

    envs = command(commands.envs)
    envs.add_argument("--remove", nargs="+", default=[], metavar="NAME", help='names, or "all"')

    lab = command(commands.lab)
    lab.add_argument("folder", nargs="?", type=Path, default=Path("mmlab-notebooks"))
    lab.add_argument("--no-open", action="store_true", help="only copy")
    what = "put mmlab inside each notebook, so that it runs by itself, as on Colab"
    lab.add_argument("--standalone", action="store_true", help=what)
    return parser

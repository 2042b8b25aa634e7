"""Runs inside one vLLM release: reports' commands through its parser, and both their scripts.

The harness comes from the reports' own no-GPU script. The first script gets the real LLM class
with the real scheduler behind it, a weightless model folder, and a shorter time-out.
Its input on stdin is JSON with `commands` and `reports`, and its last line of output is JSON.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock


def refuse(parser, message):
    raise ValueError(message)


def refusal(harness, words):
    find = harness["find"]
    parser = find("FlexibleArgumentParser", "utils.argparse_utils", "utils")()
    find("ServeSubcommand", "entrypoints.cli.serve")().subparser_init(parser.add_subparsers())
    try:
        with mock.patch.object(argparse.ArgumentParser, "error", refuse):
            parser.parse_args(words)
    except ValueError as error:
        return str(error)
    return None


def replace_offline_core(harness):
    from vllm.v1 import engine
    from vllm.v1.engine import llm_engine

    class OfflineCore(harness["Core"]):
        def get_supported_tasks(self):
            return ("generate",)

        def dp_engines_running(self):
            return False

        def add_request(self, request):
            self.request = request

        def get_output(self):
            if self.observe(self.request)["outcome"] == "hang":
                signal.setitimer(signal.ITIMER_REAL, min(0.1, signal.alarm(0)))
                time.sleep(60)
            reason = engine.FinishReason.LENGTH
            last = engine.EngineCoreOutput(self.request.request_id, [0], finish_reason=reason)
            return engine.EngineCoreOutputs(outputs=[last])

    llm_engine.Executor = mock.Mock()
    llm_engine.EngineCoreClient = mock.Mock(make_client=lambda **k: OfflineCore(k["vllm_config"]))


def first_script(harness, report, name, answer):
    """What `python report.py NAME` prints, or ends with."""
    printed, script = io.StringIO(), {"__name__": "report"}
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed):
        for file, value in report["files"].items():
            Path(folder, file).write_text(json.dumps(value))
        try:
            harness["gpu"].update(report["gpu"])
            replace_offline_core(harness)
            exec(report["first"], script)
            script["MODEL"] = folder
            script["CASES"][name][0].pop("tensor_parallel_size", None)  # one GPU is described
            script["run"](name, *script["CASES"][name])
        except BaseException as error:
            print(f"{type(error).__name__}: {error}")
    answer.send(printed.getvalue().strip())
    os._exit(0)


def in_a_process(function, *arguments):
    answers, sender = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=function, args=(*arguments, sender)).start()
    sender.close()
    return answers.recv()


def main():
    asked, harness, seen = json.load(sys.stdin), None, {}
    for name, report in asked["reports"].items():
        script = {"__name__": "no_gpu"}
        exec(report["no_gpu"], script)
        if harness is None:  # vLLM is imported once
            harness = script
            harness["prepare"]({})
            harness["prepare"] = lambda patched: None
        with contextlib.redirect_stdout(printed := io.StringIO()):
            printed.fileno = lambda: 1
            harness["main"](script["FINDING"], script["CASES"], script["FILES"])
        report |= {"files": script["FILES"], "gpu": script["CASES"]["request"]["deployment"]["gpu"]}
        first = {
            case: in_a_process(first_script, harness, report, case) for case in report["cases"]
        }
        seen[name] = {"no_gpu": printed.getvalue().splitlines(), **first}
    refusals = [refusal(harness, words) for words in asked["commands"]]
    print(f"\n{json.dumps({'reports': seen, 'refusals': refusals})}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    gc.disable()  # a quarter of the time that vLLM takes to import
    main()

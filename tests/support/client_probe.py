"""Runs inside one vLLM release, and prints what its HTTP layer and its LLM class accept.

Its input, on stdin, is a JSON list of HTTP requests. They go straight into the release's ASGI
application, which has no engine: a request that gets as far as needing one has the status 200.
"""

import asyncio
import gc
import inspect
import json
import sys

from machine import describe_machine, find

API_KEY = "probe-key"


async def status_of(app, request):
    scope = {
        "type": "http",
        "method": request["method"],
        "scheme": "http",
        "server": ("localhost", 8000),
        "path": request["path"],
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in request["headers"].items()],
    }
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": request["body"].encode()})
    try:
        await app(scope, inbox.get, outbox.put)
    except AttributeError as error:
        assert "'State' object" in str(error)
        return 200
    return outbox.get_nowait()["status"]


def keywords_of(function):
    return [name for name in inspect.signature(function).parameters if not name.startswith("_")]


def main():
    requests = json.load(sys.stdin)
    describe_machine({})
    parser = find("FlexibleArgumentParser", "utils.argparse_utils", "utils")()
    places = (f"entrypoints.{folder}.cli_args" for folder in ("common", "launchers", "openai"))
    arguments = find("make_arg_parser", *places)(parser).parse_args(["--api-key", API_KEY])
    app = find("build_app", "entrypoints.launchers.app", "entrypoints.openai.api_server")(arguments)
    llm, protocol = find("LLM", "entrypoints.llm"), "entrypoints.openai.protocol"
    chat = find("ChatCompletionRequest", "entrypoints.openai.chat_completion.protocol", protocol)
    completion = find("CompletionRequest", "entrypoints.openai.completion.protocol", protocol)
    parsers = find("MM_PARSER_MAP", "renderers.chat_utils.chat_message", "entrypoints.chat_utils")
    answer = {
        "statuses": [asyncio.run(status_of(app, request)) for request in requests],
        "chat_fields": list(chat.model_fields),
        "completion_fields": list(completion.model_fields),
        "sampling_keywords": keywords_of(find("SamplingParams", "sampling_params")),
        "chat_keywords": keywords_of(llm.chat)[1:],
        "generate_keywords": keywords_of(llm.generate)[1:],
        "part_types": list(parsers),
    }
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    gc.disable()  # a quarter of the time that vLLM takes to import
    main()

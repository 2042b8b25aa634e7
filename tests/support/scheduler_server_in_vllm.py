"""vLLM 0.9.2's own API server, scheduler and metrics on a port, around a model that does nothing.

This runs in the release's environment. Its arguments are those of `vllm serve`.
"""

import asyncio
import sys
from unittest import mock

import engine_core
from api_server import prepare
from machine import fill, find, gpu

STEP_SECONDS = 0.02
TOKEN = 120


class SteppingCore(engine_core.Core):
    """Steps the scheduler for as long as it has requests, as vLLM's engine process does."""

    def __init__(self, config):
        def fill_with_stats(function, **values):
            return fill(function, **values | {"log_stats": True})

        with mock.patch("engine_core.fill", fill_with_stats):
            super().__init__(config)

    async def add_request_async(self, request):
        self.scheduler.add_request(find("Request", "v1.request").from_engine_core_request(request))

    async def abort_requests_async(self, request_ids):
        aborted = find("RequestStatus", "v1.request").FINISHED_ABORTED
        self.scheduler.finish_requests(request_ids, aborted)

    def run_model(self, step):
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        return fill(
            find("ModelRunnerOutput", "v1.outputs"),
            req_ids=list(step.num_scheduled_tokens),
            req_id_to_index={name: index for index, name in enumerate(step.num_scheduled_tokens)},
            sampled_token_ids=[
                [TOKEN] if request.num_computed_tokens >= request.num_tokens else []
                for request in requests
            ],
            logprobs=find("LogprobsLists", "v1.outputs")(
                [[TOKEN]] * len(requests), [[0.0]] * len(requests), [1] * len(requests)
            ),
            prompt_logprobs_dict={},
            pooler_output=[],
        )

    async def get_output_async(self):
        while True:
            await asyncio.sleep(STEP_SECONDS)
            if self.scheduler.has_requests():
                step = self.scheduler.schedule()
                if outputs := self.scheduler.update_from_output(step, self.run_model(step)):
                    return outputs[0]


gpu.update(name="A100", memory_gib=40, capability=[8, 0])
prepare({})
engine_core.Core = SteppingCore
parser = find("FlexibleArgumentParser", "utils")()
arguments = find("make_arg_parser", "entrypoints.openai.cli_args")(parser).parse_args(sys.argv[1:])
asyncio.run(find("run_server", "entrypoints.openai.api_server")(arguments))

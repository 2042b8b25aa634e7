"""An engine whose answers a test chooses, for the decisions that follow from them."""

from mmlab.core.deployment import Deployment
from mmlab.core.progress import silent
from mmlab.core.result import Basis
from mmlab.generate.engines.base import Engine, Generation


class Scripted(Engine):
    """`answer(prompt's text, settings)` returns a text, or the fields of a Generation."""

    is_server = True

    def __init__(self, answer, model="Qwen/Qwen2.5-VL-3B-Instruct"):
        self.answer, self.calls = answer, []
        self.basis, self.deployment = Basis("recorded", "made-up answers"), Deployment(model)

    def run(self, jobs, report=silent, snapshots=None):
        self.calls.append(len(jobs))
        for index, (request, settings) in enumerate(jobs):
            report("Generating", index / len(jobs))
            answer = self.answer(request.text, settings)
            fields = {"text": answer} if isinstance(answer, str) else answer
            tokens = settings.mm_processor_kwargs.get("max_pixels", 802816) // 784
            tokens *= len(request.images)
            counts = {"image_tokens": tokens, "prompt_tokens": tokens + 20, "seconds": tokens / 500}
            usual = {"text": "", "finish_reason": "stop", **counts}
            yield index, Generation(self.basis, settings, **usual | fields)

    def prompt_ids(self, request):
        raise NotImplementedError

    def score(self, ids):
        raise NotImplementedError

    def special_ids(self):
        raise NotImplementedError

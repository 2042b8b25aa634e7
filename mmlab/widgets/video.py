"""The explorer of a fit that holds a video or a sound."""

import json
from dataclasses import replace
from typing import Any

from mmlab.analysis.budget import Fit
from mmlab.core.gpus import GPUS
from mmlab.core.media import Image, Medium
from mmlab.read.text import parse_value
from mmlab.widgets.call import Call, api, stated
from mmlab.widgets.controls import choice, field, number_in, row, text_in
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.model_controls import ModelControls

_COUNTS = ("max_num_batched_tokens", "max_model_len")


def _spelled(medium: Medium) -> str:
    size = f"{medium.width}x{medium.height}" if isinstance(medium, Image) else medium.spelled
    return medium.path or size or ""


class VideoExplorer(Explorer):
    def __init__(self, fit: Fit, plot: str = "frames") -> None:
        super().__init__(fit)
        deployment = self._given = fit.deployment
        self._media = [_spelled(each) for each in fit.media]
        self._at = fit.costs.index(fit.video_cost) if fit.video_cost else fit.focus
        self._model = ModelControls(self, deployment)
        gpus = {"not given": None} | {gpu.name: gpu.name for gpu in GPUS}
        sampling = json.dumps(deployment.media_io_kwargs) if deployment.media_io_kwargs else ""
        controls = {
            "video": field("video", self._media[self._at], 420, "a path, or 1280x720x900@30"),
            "media_io_kwargs": field("media_io_kwargs", sampling, 420, '{"video": {"fps": 1}}'),
            "gpu": choice("GPU", gpus, deployment.gpu, 170),
            **{n: field(n, getattr(deployment, n), 135 + 7 * len(n), "default") for n in _COUNTS},
            "text_tokens": field("text tokens", sum(fit.gaps), 170),
        }
        added = [self.add(name, control) for name, control in controls.items()]
        view = self.view(plot)
        self.quick(self._call, view)
        self.lay_out(row(*added[:2]), self._model.widget, row(*added[2:]), self.note, view.widget)

    def _call(self) -> Call:
        controls, media = self.controls, list(self._media)
        media[self._at] = controls["video"].value.strip().strip("\"'")
        counts: dict[str, Any] = {name: number_in(controls[name]) for name in _COUNTS}
        sampling = text_in(controls["media_io_kwargs"]) or "{}"
        deployment = replace(
            self._given,
            model=self._model.model.value,
            vllm=self._model.vllm.value,
            gpu=controls["gpu"].value,
            mm_processor_kwargs=self._model.mm_processor_kwargs(),
            media_io_kwargs=parse_value(sampling, "media_io_kwargs"),
            **counts,
        )
        given = media[0] if len(media) == 1 else media
        text = number_in(controls["text_tokens"]) or 0
        return api("budget", given, deployment.model, **stated(deployment), text_tokens=text)

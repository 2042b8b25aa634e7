"""Turns requests into the tensors that a transformers model takes, and tokens back into text."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import jinja2
import torch
from tokenizers.decoders import DecodeStream

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.patches import upright_pixels
from mmlab.core.request import Part, Request
from mmlab.generate.engines.request_faults import with_image_faults

Inputs = dict[str, Any]  # the model's keyword arguments, all of them tensors
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # these mark the image tokens


def _template_part(part: Part) -> dict[str, str]:
    return {"type": "image"} if part.image else {"type": "text", "text": part.text}


def _with_ids(inputs: Inputs, ids: Sequence[int]) -> Inputs:
    """Return the inputs with other token ids in place of the processor's."""
    processor_ids = inputs["input_ids"][0].tolist()
    replaced = {"input_ids": list(ids), "attention_mask": [1] * len(ids)}
    for name in _TOKEN_TYPES:
        if name in inputs:
            type_of = dict(zip(processor_ids, inputs[name][0].tolist(), strict=True))
            replaced[name] = [type_of.get(token, 0) for token in ids]
    return inputs | {name: torch.tensor([values]) for name, values in replaced.items()}


def with_answer(inputs: Inputs, answer: Sequence[int]) -> Inputs:
    """Return the inputs with text tokens appended to the prompt."""
    if not answer:
        return inputs
    added = {"input_ids": answer, "attention_mask": [1] * len(answer)}
    added |= dict.fromkeys(_TOKEN_TYPES, [0] * len(answer))
    return inputs | {
        name: torch.cat([inputs[name], inputs[name].new_tensor([list(values)])], 1)
        for name, values in added.items()
        if name in inputs
    }


@dataclass
class Encoder:
    """A model's processor, with the injected faults that concern the prompt."""

    model_name: str
    processor: Any  # for a text model, its tokenizer
    faults: tuple[str, ...] = ()
    forced_ids: Sequence[int] | None = None  # used in place of the processor's ids

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def takes_images(self) -> bool:
        return self.processor is not self.tokenizer

    def bos(self) -> list[int]:
        """Return the id that every prompt should start with, if there is one."""
        bos = [self.tokenizer.bos_token_id]
        start = self.tokenizer("a")["input_ids"][:1]
        if start != bos and self.processor.chat_template:
            chat = self._render([{"role": "user", "content": [{"type": "text", "text": "a"}]}], {})
            start = self.tokenizer(chat, add_special_tokens=False)["input_ids"][:1]
        return bos if start == bos else []

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    def tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return each token's text. A character of several tokens belongs to the last of them."""
        try:
            stream = DecodeStream(skip_special_tokens=False)
            return [stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in tokens]
        except Exception:  # a slow tokenizer, or invalid bytes; tokenizers has no error class
            return [self.tokenizer.decode([token]) for token in tokens]

    def token_ends(self, tokens: list[int]) -> tuple[int, ...]:
        """Return the length of the text after each token, or nothing if that is not known."""
        try:
            stream = DecodeStream(skip_special_tokens=True)
            pieces = [stream.step(self.tokenizer.backend_tokenizer, token) for token in tokens]
        except Exception:  # a slow tokenizer, or invalid bytes; tokenizers has no error class
            return ()
        return tuple(accumulate(len(piece or "") for piece in pieces))

    @cached_property
    def _template_takes_strings(self) -> bool:
        """Most text models' templates do, but Llama Guard's silently drops string content."""
        if self.takes_images:
            return False
        messages = [{"role": "user", "content": "a probe"}]
        with suppress(jinja2.TemplateError):
            return "a probe" in self.tokenizer.apply_chat_template(messages, tokenize=False)
        return True

    def _render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        if not self.processor.chat_template:
            raise MmlabError(say("engines.no-chat-template", model=self.model_name))
        if self._template_takes_strings:
            for message in messages:
                message["content"] = "\n".join(part["text"] for part in message["content"])
        options = {"add_generation_prompt": True} | options
        try:
            return str(self.processor.apply_chat_template(messages, tokenize=False, **options))
        except jinja2.TemplateError as error:
            raise MmlabError(say("engines.template-error", reason=str(error))) from error

    def _prompt(self, request: Request) -> tuple[str, bool]:
        """Return the prompt's text, and whether the tokenizer should add special tokens."""
        add_special_tokens = request.options.get("add_special_tokens")
        if not request.messages:
            return request.prompt or "", add_special_tokens is not False
        if "no-template" in self.faults:
            marker = str(getattr(self.processor, "image_token", ""))
            return "\n".join(marker if part.image else part.text for part in request.parts), True
        messages = [
            {"role": message.role, "content": list(map(_template_part, message.parts))}
            for message in request.messages
        ]
        options = request.option("chat_template_kwargs")
        options["add_generation_prompt"] = request.options.get("add_generation_prompt", True)
        return self._render(messages, options), bool(add_special_tokens)

    def _with_bos_faults(self, inputs: Inputs) -> Inputs:
        doubled, missing = "bos-doubled" in self.faults, "bos-missing" in self.faults
        ids = inputs["input_ids"]
        if doubled == missing or ids[0, :1].tolist() != self.bos():  # both faults cancel out
            return inputs
        per_token = [name for name, tensor in inputs.items() if tensor.shape == ids.shape]
        positions = [0, *range(ids.shape[1])] if doubled else list(range(1, ids.shape[1]))
        return inputs | {name: inputs[name][:, positions] for name in per_token}

    def _processor_kwargs(self, request: Request) -> dict[str, Any]:
        """Return the request's kwargs. Older transformers needs both of Qwen's limits or none."""
        kwargs = request.processor_kwargs
        if "size" in kwargs or not kwargs.keys() & {"min_pixels", "max_pixels"}:
            return kwargs
        size = dict(getattr(self.processor.image_processor, "size", None) or {})
        own = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        return {name: value for name, value in own.items() if value} | kwargs

    def encode(self, request: Request) -> Inputs:
        request = with_image_faults(request, self.faults)
        images = list(map(upright_pixels, request.images))
        if images and (not self.takes_images or request.prompt_token_ids):
            raise MmlabError(say("engines.takes-no-images", model=self.model_name))
        if request.prompt_token_ids is not None:
            return {"input_ids": torch.tensor([request.prompt_token_ids])}
        text, add_special_tokens = self._prompt(request)
        options = {"text": text, "add_special_tokens": add_special_tokens, "return_tensors": "pt"}
        try:
            if images:
                kwargs = self._processor_kwargs(request)
                # transformers has deprecated names that vLLM still takes, such as max_pixels.
                with warnings.catch_warnings(action="ignore", category=FutureWarning):
                    encoded = self.processor(images=images, **options, **kwargs)
            else:
                encoded = self.tokenizer(**options, return_token_type_ids=False)
        except ValueError as error:
            raise MmlabError(say("engines.processor-error", reason=str(error))) from error
        inputs = {name: value for name, value in encoded.items() if torch.is_tensor(value)}
        inputs = self._with_bos_faults(inputs)
        if "image-causal" in self.faults:
            inputs |= {name: inputs[name] * 0 for name in _TOKEN_TYPES if name in inputs}
        return inputs if self.forced_ids is None else _with_ids(inputs, self.forced_ids)

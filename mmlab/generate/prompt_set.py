"""Reads a sweep's prompts and their expected answers from a dict, a folder or JSON Lines."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError, NotCovered, clip
from mmlab.core.media import Image
from mmlab.core.messages import counted, join, say
from mmlab.core.releases import RELEASES
from mmlab.core.request import Request, user_turn
from mmlab.generate.engines.body import embed, read_body
from mmlab.generate.engines.settings import SAMPLING_NAMES
from mmlab.read.dataset import holds_requests, read_dataset, row_name
from mmlab.read.images import read_images
from mmlab.read.text import read_records, read_text
from mmlab.simulate.request.api import request_api

ONE_PROMPT = "request"  # the name of a prompt that the user did not name
_HELD_BYTES = 16 * 2**20  # of image files. Those beyond it are read when their turn comes.
_EXPECTED_COLUMN = "expected"
_IMAGE_COLUMNS = ("image", "images", "image_path", "file_name")
_REQUEST_KEYS = ("messages", "prompt", "prompt_token_ids", "multi_modal_data", "body", "request")
_ID_COLUMNS = ("id", "custom_id", "request_id", "method", "url")  # and the rest of a batch's line


@dataclass
class PromptSet:
    requests: dict[str, Request]
    expected: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _about_images(images: Any, question: Any) -> Request:
    if not isinstance(question, str):
        raise MmlabError('Say what to ask about each image, as in question="What does it say?".')
    return user_turn(*read_images(images), question)


def _from_folder(folder: Path, question: str | None) -> PromptSet:
    prompts, others = PromptSet({}), []
    for name, item in sorted(read_dataset(folder), key=lambda entry: entry[0]):
        if isinstance(item, Image):
            prompts.requests[name] = _about_images(item, question)
        elif isinstance(item, MmlabError) and not isinstance(item, NotCovered):
            raise MmlabError(f"{item} Repair it, or move it out of {folder}.")
        else:
            others.append(name)
    if others:
        files = counted(len(others), "file")
        prompts.notes.append(say("sweep.not-images", files=files, name=others[0]))
    return prompts


def _with_full_paths(value: Any, folder: Path, key: str = "") -> Any:
    """Return a row in which an image that lies beside its file has its full path."""
    if isinstance(value, dict):
        return {name: _with_full_paths(item, folder, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_full_paths(item, folder, key) for item in value]
    may_be_path = isinstance(value, str) and key in (*_IMAGE_COLUMNS, "image_url", "url")
    if may_be_path and not value.startswith("data:") and os.path.isfile(folder / value):
        return str(folder / value)
    return value


def _request_fields() -> set[str]:
    """Return the keys of a row that belong to its request. The others are the dataset's columns."""
    fields = {*_REQUEST_KEYS, *SAMPLING_NAMES, "extra_body"}
    for api in map(request_api, (RELEASES[0], RELEASES[-1])):
        fields |= {*api.chat_fields, *api.completion_fields}
    return fields.difference(_ID_COLUMNS)


def _row_request(row: dict[str, Any], question: str | None, fields: set[str]) -> Request:
    body = {key: value for key, value in row.items() if key in fields}
    images = next((row[key] for key in _IMAGE_COLUMNS if row.get(key)), None)
    if images is None and body.keys() & _REQUEST_KEYS:
        return read_body(body, embeds=False)
    if "messages" in body:
        return read_body(body, images, embeds=False)
    question = row.get("question") or body.pop("prompt", None) or question
    if images is None and "question" not in row:
        raise MmlabError('It needs "messages", "prompt", "question" or "image".')
    return read_body(_about_images(images, question).body(lambda image: image) | body, embeds=False)


def _from_lines(path: Path, question: str | None, column: str) -> PromptSet:
    prompts, fields = PromptSet({}), _request_fields()
    columns: set[str] = set()
    for place, row in read_records(path):
        try:
            if isinstance(row, MmlabError):
                raise row
            row = {"messages": row} if isinstance(row, list) else row
            if not isinstance(row, dict):
                raise MmlabError(f'A row is an object, as in {{"question": ...}}, not {clip(row)}.')
            name = row_name(row, place)
            if name in prompts.requests:
                raise MmlabError(f"An earlier row has the id {clip(name)} too. Rename one.")
            rest = {key: value for key, value in row.items() if key != column}
            rest = _with_full_paths(rest, path.absolute().parent)
            prompts.requests[name] = _row_request(rest, question, fields)
            if row.get(column) is not None:
                prompts.expected[name] = _expected_text(row[column], name)
        except MmlabError as error:
            raise MmlabError(f"{path}, {place}: {error}") from error
        columns |= rest.keys() - {*fields, *_ID_COLUMNS, *_IMAGE_COLUMNS, "question"}
    if columns:
        prompts.notes.append(say("sweep.unused-columns", names=join(sorted(columns), ", ")))
    return prompts


def _from_values(prompts: Any, question: str | None) -> PromptSet:
    if isinstance(prompts, (list, tuple)):
        prompts = {f"prompt {number}": prompt for number, prompt in enumerate(prompts, 1)}
    if not isinstance(prompts, Mapping):
        raise MmlabError(f'Name the prompts, as in {{"poem": messages}}, not {clip(prompts)}.')
    requests = {}
    for name, prompt in prompts.items():
        is_request = question is None
        request = read_body(prompt, embeds=False) if is_request else _about_images(prompt, question)
        requests[str(name)] = request
    return PromptSet(requests)


def _expected_text(value: Any, name: str) -> str:
    if isinstance(value, os.PathLike):
        return read_text(value)
    if not isinstance(value, (str, int, float)):
        raise MmlabError(f"The expected answer to {clip(name)} must be text, not {clip(value)}.")
    return str(value)


def _texts_beside(requests: dict[str, Request]) -> Iterator[tuple[str, str]]:
    """Yield the text in page.txt or page.png.txt for each prompt whose first image is page.png."""
    for name, request in requests.items():
        if request.images and (path := request.images[0].path):
            stems = (os.path.splitext(path)[0], path)
            files = (stem + ending for stem in stems for ending in (".txt", ".TXT", ".Txt"))
            if file := next(filter(os.path.isfile, files), None):
                yield name, read_text(file)


def _texts_by_name(expected: Any, names: list[str]) -> dict[str, str]:
    """Return the texts of a mapping, whose keys may omit a file's ending, or of a column."""
    known = {os.path.splitext(name)[0]: name for name in names} | {name: name for name in names}
    if hasattr(expected, "tolist"):  # a column of a DataFrame, which may be indexed by name
        has_names = any(str(key) in known for key in getattr(expected, "index", ()))
        expected = dict(expected) if has_names else expected.tolist()
    if isinstance(expected, (list, tuple)):
        if len(expected) != len(names):
            raise MmlabError(f"expected has {len(expected)} texts for {len(names)} prompts.")
        expected = dict(zip(names, expected, strict=True))
    if not isinstance(expected, Mapping):
        raise MmlabError(
            f'expected is a dict of texts by prompt, a column of the JSON Lines file, or ".txt" '
            f"for the files beside the images, not {clip(expected)}."
        )
    texts = {}
    for key, value in expected.items():
        if str(key) not in known:
            raise MmlabError(f"expected has {clip(key)}, but the prompts are {clip(names, 200)}.")
        if value is not None and value == value:  # pandas writes a missing text as NaN
            texts[known[str(key)]] = _expected_text(value, str(key))
    return texts


def _with_first_images_held(requests: dict[str, Request]) -> dict[str, Request]:
    """Read the first images in: a small sweep outlives its files, and a large one stays small."""
    room = _HELD_BYTES

    def hold(image: Image) -> Image:
        nonlocal room
        if not image.path:
            return image
        room -= os.path.getsize(image.path) if os.path.isfile(image.path) else 0
        return embed(image) if room >= 0 else replace(image, path=os.path.abspath(image.path))

    return {name: request.map_images(hold) for name, request in requests.items()}


def _read_source(request: Any, prompts: Any, question: str | None, expected: Any) -> PromptSet:
    if (request is None) == (prompts is None):
        raise MmlabError('Give one request, or several as prompts={"a name": request}.')
    if prompts is None:
        return _from_values({ONE_PROMPT: request}, question)
    if not isinstance(prompts, (str, os.PathLike)):
        return _from_values(prompts, question)
    path = Path(prompts).expanduser()
    if not os.path.exists(path):
        raise MmlabError(f"There is no folder or JSON Lines file {clip(str(path))}.")
    if not holds_requests(path):
        return _from_folder(path, question)
    return _from_lines(path, question, expected if isinstance(expected, str) else _EXPECTED_COLUMN)


def read_prompts(request: Any, prompts: Any, question: str | None, expected: Any) -> PromptSet:
    """Return the prompts by name, with the expected answers that are given or lie beside them."""
    found = _read_source(request, prompts, question, expected)
    names, is_path = list(found.requests), isinstance(prompts, (str, os.PathLike))
    if not names:
        raise MmlabError(f"There is no prompt or image in {clip(prompts)}.")
    if expected is False:
        found.expected = {}
    elif expected is None:
        if is_path and not found.expected:
            found.expected = dict(_texts_beside(found.requests))
            found.notes += [say("sweep.texts-beside")] if found.expected else []
    elif expected is True or (isinstance(expected, str) and expected == ".txt"):
        found.expected = dict(_texts_beside(found.requests))
        if not found.expected:
            raise MmlabError("No image has a .txt file beside it. Put page.txt beside page.png.")
    elif prompts is None and isinstance(expected, (str, os.PathLike)):
        found.expected = {ONE_PROMPT: _expected_text(expected, ONE_PROMPT)}
    elif isinstance(expected, str) and is_path and holds_requests(prompts):
        if not found.expected:
            raise MmlabError(f"No row of {prompts} has the column {clip(expected)}.")
    else:
        found.expected = _texts_by_name(expected, names)
    if 0 < len(found.expected) < len(names):
        found.notes.append(say("sweep.some-expected", count=len(found.expected), total=len(names)))
    return replace(found, requests=_with_first_images_held(found.requests))

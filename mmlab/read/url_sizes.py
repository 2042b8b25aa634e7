"""Gives a size to each medium of a dataset that is only a URL, from a table or by fetching it."""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Medium
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.read.dataset import Entry
from mmlab.read.media import fetch_medium, read_media, read_medium
from mmlab.read.text import read_text

_DOWNLOADS_AT_ONCE = 8
_ROWS_AHEAD = 32
_CACHED_URLS = 4096


def _read_rows(path: str | os.PathLike[str]) -> list[list[str]]:
    text = read_text(path)
    first_row = next((line for line in text.splitlines() if "://" in line), "")
    delimiter = max(",;\t", key=first_row.rfind)  # a URL may hold any of them
    try:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in rows]
    except csv.Error as error:
        raise MmlabError(f"{clip(os.fspath(path))} is not a CSV file: {error}.") from None


def _read_table(path: str | os.PathLike[str]) -> dict[str, str]:
    """Read CSV rows of a URL and either "WxH" or a width and a height. A header is optional."""
    sizes, columns = {}, list[int]()
    for row in _read_rows(path):
        url = next((cell for cell in row if "://" in cell), None)
        names = [cell.lower() for cell in row]
        if url:
            in_columns = [row[column] for column in columns if column < len(row)]
            sides = in_columns or [cell for cell in row if cell not in (url, "")]
            sizes[url] = "x".join(side.removesuffix(".0") for side in sides)
        elif "width" in names and "height" in names:
            columns = [names.index("width"), names.index("height")]
    if not sizes:
        raise MmlabError(f"{clip(os.fspath(path))} has no rows of URL,WIDTH,HEIGHT.")
    return sizes


def _read_sizes(sizes: Any) -> dict[str, Medium]:
    if isinstance(sizes, (str, os.PathLike)):
        sizes = _read_table(sizes)
    if not isinstance(sizes, Mapping):
        raise MmlabError(f"sizes maps each URL to a size, or names a CSV file, not {clip(sizes)}.")
    media = {}
    for url, size in sizes.items():
        try:
            media[url] = read_medium(size).size_only()
        except MmlabError:
            raise MmlabError(
                f"The size {clip(size)} for {clip(url)} cannot be read. Write it as 4000x3000, or "
                "in a CSV file as URL,WIDTH,HEIGHT."
            ) from None
    return media


class UrlSizes:
    """Takes a size from `sizes`, else from a download, else from the `images` for all URLs."""

    def __init__(self, images: Any, sizes: Any, fetch: bool) -> None:
        stand_ins = [medium.size_only() for medium in read_media(images)]
        self._stand_ins = {medium.modality: medium for medium in stand_ins}
        if len(self._stand_ins) < len(stand_ins) or not all(medium.known for medium in stand_ins):
            raise MmlabError(
                "Give one size or file for all images that are only URLs. To give each URL its "
                "own, use sizes= or --sizes."
            )
        self._sizes = {} if sizes is None else _read_sizes(sizes)
        self._fetches = fetch
        self._fetch_once = lru_cache(maxsize=_CACHED_URLS)(self._fetch)
        self._assumed: dict[str, Medium] = {}
        self._first_failure = ""

    @property
    def notes(self) -> list[str]:
        notes: list[str] = [
            say("analysis.url-size-assumed", modality=modality, size=str(medium))
            for modality, medium in self._assumed.items()
        ]
        if self._first_failure:
            notes.append(say("analysis.fetch-failed", reason=self._first_failure))
        return notes

    def _fetch(self, medium: Medium) -> Medium:
        try:
            return fetch_medium(medium).size_only()
        except MmlabError as error:
            self._first_failure = self._first_failure or error.args[0]
            return medium

    def _sized(self, medium: Medium) -> Medium:
        if medium.known:
            return medium
        sized = self._sizes.get(medium.url) or (
            self._fetch_once(medium) if self._fetches else medium
        )
        if not sized.known and medium.modality in self._stand_ins:
            sized = self._assumed[medium.modality] = self._stand_ins[medium.modality]
        if sized.modality != medium.modality:
            return medium
        return replace(sized, url=medium.url)  # vLLM may refuse the URL

    def _with_sizes(self, entry: Entry) -> Entry:
        name, item = entry
        if isinstance(item, Request) and not all(medium.known for medium in item.media):
            return name, item.map_media(self._sized)
        return entry

    def apply(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        if not self._fetches:
            yield from map(self._with_sizes, entries)
            return
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            while batch := list(islice(entries, _ROWS_AHEAD)):
                yield from pool.map(self._with_sizes, batch)

"""Tokenizers with one interface: the model's own, and an outline that needs no files."""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from mmlab.core.errors import MmlabError
from mmlab.core.storage import remember_input


def estimate_tokens(text: str) -> int:
    """Estimate a text's tokens: one per 4.5 ASCII letters, 2.5 other letters or 1 digit."""
    latin = len(text.encode("ascii", "ignore"))
    digits = len(re.findall(r"[0-9]", text))
    return max(1, round((latin - digits) / 4.5 + digits + (len(text) - latin) / 2.5))


class Tokenizer(Protocol):
    exact: bool = True
    saved_truncation: int | None = None

    def encode(self, text: str) -> list[int]:
        """Return the ids, without a BOS. A negative id stands for text that was not split."""

    def encode_words(self, words: Sequence[str]) -> list[int]:
        """Return the ids of a text that the model's own tokenizer splits into these words."""
        return self.encode("".join(words))

    def decode(self, ids: Sequence[int]) -> str: ...

    def knows(self, token: int) -> bool:
        """Return whether `decode` has a text for this id."""

    def weight(self, token: int) -> int:
        """Return how many real tokens an id stands for."""
        return 1

    def prefix(self) -> list[int]:
        """Return the ids that the tokenizer puts before a raw prompt."""


class Vocabulary(Hashable, Protocol):
    """The tokens of a model that are known without its files."""

    @property
    def atoms(self) -> Mapping[str, int]:
        """Texts that are one token wherever they stand."""

    @property
    def phrases(self) -> Mapping[str, Sequence[tuple[str, int]]]:
        """Texts whose tokens are known when they stand between atoms."""

    @property
    def bos(self) -> str | None: ...

    @property
    def embedding_token(self) -> str: ...


@lru_cache(maxsize=16)
def _outline_tables(vocabulary: Vocabulary) -> tuple[dict[int, str], re.Pattern[str]]:
    """Return the text of each known id, and the pattern that finds the known texts."""
    texts = {token: text for text, token in vocabulary.atoms.items()}
    for tokens in vocabulary.phrases.values():
        texts |= {token: text for text, token in tokens}
    # The sentences that a processor writes are also found inside other text.
    sentences = [text for text, tokens in vocabulary.phrases.items() if len(tokens) > 1]
    patterns = []
    for text in sorted([*vocabulary.atoms, *sentences], key=len, reverse=True):
        pattern = re.escape(text)
        if text == vocabulary.embedding_token:  # these come in thousands, so match a run at once
            pattern += f"(?:{pattern}){{0,4096}}"
        elif text.startswith(" "):  # the space joins the first word, unless it ends a longer run
            pattern = f" (?<!  ){re.escape(text[1:])}"
        patterns.append(pattern)
    return texts, re.compile(f"({'|'.join(patterns) or '(?!)'})")


class OutlineTokenizer(Tokenizer):
    """Exact for markers, turn tokens and Gemma's newline runs. Other text stays in one piece."""

    exact = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        texts, self._splitter = _outline_tables(vocabulary)
        self._texts = dict(texts)
        self._unsplit: dict[str, int] = {}
        self._words: set[int] = set()  # not split, but known to be one token

    def encode(self, text: str) -> list[int]:
        atoms, phrases = self._vocabulary.atoms, self._vocabulary.phrases
        embedding = self._vocabulary.embedding_token
        ids = []
        for piece in filter(None, self._splitter.split(text)):
            if piece in atoms:
                ids.append(atoms[piece])
            elif piece in phrases:
                ids += [token for _, token in phrases[piece]]
            elif embedding in atoms and piece.startswith(embedding):
                ids += [atoms[embedding]] * (len(piece) // len(embedding))
            else:
                token = self._unsplit.setdefault(piece, -1 - len(self._unsplit))
                self._texts[token] = piece
                ids.append(token)
        return ids

    def encode_words(self, words: Sequence[str]) -> list[int]:
        ids = [token for word in words for token in self.encode(word)]
        self._words.update(ids)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join([self._texts.get(token) or f"⟨{token}⟩" for token in ids])

    def knows(self, token: int) -> bool:
        return token in self._texts

    def weight(self, token: int) -> int:
        return 1 if token >= 0 or token in self._words else estimate_tokens(self._texts[token])

    def prefix(self) -> list[int]:
        return self.encode(self._vocabulary.bos or "")


class ModelTokenizer(Tokenizer):
    """A model's tokenizer.json, without the truncation or padding that may be saved in it."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        try:
            loaded: Any = tokenizers.Tokenizer.from_file(str(path))
            if hasattr(loaded, "compile"):  # tokenizers 1.0
                self.saved_truncation = getattr(loaded.truncation, "max_length", None)
                loaded.truncation = loaded.padding = None
                loaded = loaded.compile()
            else:
                self.saved_truncation = (loaded.truncation or {}).get("max_length")
                loaded.no_truncation()
                loaded.no_padding()
        except Exception as error:  # the library raises a bare Exception
            raise MmlabError(f"Cannot read {path.name}: {error}. Download it again.") from error
        self._tokenizer = loaded

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def knows(self, token: int) -> bool:
        return self._tokenizer.id_to_token(token) is not None

    def prefix(self) -> list[int]:
        return list(self._tokenizer.encode("").ids)


class ProcessorTokenizer(Tokenizer):
    """A tokenizer that transformers has loaded."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def knows(self, token: int) -> bool:
        return token < len(self._tokenizer)

    def prefix(self) -> list[int]:
        return list(self._tokenizer("")["input_ids"])


@lru_cache(maxsize=4)
def _load(path: Path, modified: int) -> ModelTokenizer:
    return ModelTokenizer(path)


def load_tokenizer(path: Path) -> ModelTokenizer:
    """Return the tokenizer in a file, which is read again only if it has changed."""
    remember_input(path)
    return _load(path, path.stat().st_mtime_ns)

"""Texts as inputs: tokenised once, and padded batch by batch to the longest in the batch."""

import hashlib
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stabgap import heartbeat
from stabgap.data import cache
from stabgap.data.inputs import Indices, Inputs
from stabgap.data.source import Rows
from stabgap.errors import DataError
from stabgap.runtime import sent

PADDING = -1
"""Fills a batch's shorter rows. No token has this number, so a batch is also its own mask."""
_TEXTS_AT_ONCE = 1024
_INFERENCE_TOKENS = 1 << 15


def tidy(text: str) -> str:
    """Undo what saving did to a text: line ends, outer or no-break spaces, and split accents."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\xa0", " ")).strip()


class Tokens(NamedTuple):
    """The tokens of many texts, end to end."""

    ids: np.ndarray
    starts: np.ndarray
    """Where each text's tokens begin, and lastly where they all end."""
    cut: np.ndarray
    """Whether each text was longer than the limit."""

    def padded(self, texts: Indices) -> np.ndarray:
        """Return a row for each of these texts, as wide as the longest."""
        starts, stops = self.starts[texts], self.starts[texts + 1]
        places = starts[:, None] + np.arange((stops - starts).max(initial=1))
        ids = self.ids.take(places, mode="clip").astype(np.int64)
        return np.where(places < stops[:, None], ids, PADDING)


class Tokenizer:
    """Turns texts into tokens, by a description that holds the whole tokenizer as JSON."""

    def __init__(self, description: dict[str, Any], device: torch.device) -> None:
        self.description, self.device = description, device
        self.shape = (description["max_tokens"],)
        self.batch_size = int(np.clip(_INFERENCE_TOKENS // self.shape[0], 8, 512))

    def __call__(self, texts: Sequence[str]) -> Tokens:
        import tokenizers  # comes with the extra `hf`, as does any backbone for text

        tokenizer = tokenizers.Tokenizer.from_str(self.description["tokenizer"])
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.shape[0])
        ids, lengths, cut = [], [0], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            heartbeat.beat()
            encoded = tokenizer.encode_batch_fast(list(texts[start : start + _TEXTS_AT_ONCE]))
            ids.append(np.fromiter(chain.from_iterable(text.ids for text in encoded), np.int32))
            lengths += map(len, encoded)
            cut += [bool(text.overflowing) for text in encoded]
        return Tokens(np.concatenate(ids), np.cumsum(lengths), np.array(cut, bool))

    def cached(self, texts: np.ndarray) -> Tokens:
        """Tokenise a data set's texts, or take their tokens from the cache."""
        digest = hashlib.sha256(repr(self.description).encode())
        for text in texts:
            digest.update(b"%d %b" % (len(text), text.encode()))

        def make(folder: Path) -> None:
            np.savez(folder / "tokens.npz", *self(texts.tolist()))

        with suppress(OSError):  # A read-only or full cache costs time, not the run.
            folder = cache.entry("decoded", ("tokens", digest.hexdigest()), make, user=make)
            with np.load(folder / "tokens.npz") as stored:
                return Tokens(*stored.values())
        return self(texts.tolist())

    def batches(self, examples: Any) -> Iterator[Tensor]:
        """Yield the network's input for the texts that a user gives to an exported model."""
        if isinstance(examples, Mapping) or hasattr(examples, "columns"):  # which list their keys
            raise DataError("this model takes texts; give it the column of texts, not the table.")
        several = isinstance(examples, Iterable) and not isinstance(examples, str)
        texts = list(examples) if several else [examples]
        for number, text in enumerate(texts):
            if not isinstance(text, str) or not text.strip():
                given = reprlib.repr(text)
                raise DataError(f"this model takes texts, and example {number} is {given}.")
        if not texts:
            return
        tokens, every = self([tidy(text) for text in texts]), np.arange(len(texts))
        for start in every[:: self.batch_size]:
            yield sent(tokens.padded(every[start : start + self.batch_size]), self.device)


class Texts(Inputs):
    """A split of texts."""

    def __init__(self, rows: Rows, tokenizer: Tokenizer) -> None:
        self._rows, self._tokenizer = rows, tokenizer
        self.labels, self.device, self.shape = rows.labels, tokenizer.device, tokenizer.shape
        self.inference_batch_size = tokenizer.batch_size
        # The whole table is tokenised, so that every split and seed shares one entry of the cache.
        self._tokens = tokenizer.cached(rows.table)
        self.cut = self._tokens.cut[rows.positions]
        """Whether each text was longer than the limit."""

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        for indices in islice(plan, start, None):
            heartbeat.beat()
            yield sent(self._padded(indices), self.device)

    def example(self) -> Tensor:
        return torch.zeros(1, *self.shape, dtype=torch.int64, device=self.device)

    def content_of(self, indices: Indices) -> bytes:
        digest = hashlib.sha256()
        for start in range(0, len(indices), _TEXTS_AT_ONCE):
            rows = self._padded(indices[start : start + _TEXTS_AT_ONCE])
            digest.update(repr(rows.shape).encode() + rows.tobytes())
        return digest.digest()

    def describe(self) -> dict[str, Any]:
        return self._tokenizer.description

    def prepared_as(self, description: dict[str, Any]) -> Inputs:
        if "tokenizer" not in description:
            raise DataError("the other run did not train on texts.")
        other = Texts(self._rows, Tokenizer(description, self.device))
        other.labels = self.labels
        return other

    def _padded(self, indices: Indices) -> np.ndarray:
        return self._tokens.padded(self._rows.positions[indices])

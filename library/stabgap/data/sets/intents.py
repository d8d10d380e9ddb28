"""Sets of short requests, each labelled with its intent: Banking77 and CLINC150."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from stabgap.data.readers import tables
from stabgap.data.readers.datasets import Text, TextConfig
from stabgap.data.readers.row_files import TextReader
from stabgap.data.sets.download import Remote
from stabgap.data.sets.published import Published, holding
from stabgap.data.source import Source
from stabgap.data.text import tidy
from stabgap.errors import DataError
from stabgap.registry import register

_GITHUB = "https://raw.githubusercontent.com"


class Intents(Published):
    """A named set of texts, which may also be stored as any table that the reader `text` takes."""

    class Config(TextConfig):
        pass

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return Text.first_defaults(stated)

    def sorted_copy(self, path: Path) -> Path | None:
        return None

    def load(self, path: Path) -> Source[Any]:
        list(self.obtain(path))
        return self.read(self.find(path) or path)

    def read(self, root: Path) -> Source[Any]:
        options = Text.Config.model_validate({"name": "text", "match_case": True})
        return TextReader(options).read(root)


@register("banking77")
class Banking77(Intents):
    """13,083 questions to a bank in 77 intents, by Casanueva et al. (2020); CC BY 4.0."""

    classes = 77
    defaults: ClassVar[Mapping[str, Any]] = {"scenario.tasks": 7}
    # In this order, since the last file is the one that shows the set to be there.
    checksums: ClassVar[Mapping[str, str]] = {
        "train.csv": "cec64185f4197906aabce0781ef9a19b",
        "test.csv": "8dcd9dc31b686c75ec1f24bf23c140cb",
    }

    def find(self, path: Path) -> Path | None:
        return holding(path, "test.*", "banking_data") or holding(path, "test-*.parquet", "data")

    def wanted(self) -> str:
        return "train.csv and test.csv"

    def remotes(self) -> Sequence[Remote]:
        folder = f"{_GITHUB}/PolyAI-LDN/task-specific-datasets/master/banking_data"
        return [Remote(name, [f"{folder}/{name}"], md5) for name, md5 in self.checksums.items()]


@register("clinc150")
class Clinc150(Intents):
    """22,500 requests to an assistant in 150 intents, by Larson et al. (2019); CC BY 3.0."""

    classes, has_validation = 150, True
    defaults: ClassVar[Mapping[str, Any]] = {"scenario.tasks": 10}
    whole = "data_full.json"

    def find(self, path: Path) -> Path | None:
        return holding(path, self.whole, "data") or holding(path, "test.*")

    def wanted(self) -> str:
        return f"{self.whole}, or train.jsonl, validation.jsonl and test.jsonl,"

    def remotes(self) -> Sequence[Remote]:
        return [Remote(self.whole, [f"{_GITHUB}/clinc/oos-eval/master/data/{self.whole}"])]

    def read(self, root: Path) -> Source[Any]:
        if not (file := root / self.whole).is_file():
            return super().read(root)
        texts, splits = {}, {}
        try:
            stored = json.loads(file.read_bytes())
            for split in ("train", "val", "test"):  # The others hold the out-of-scope requests.
                texts[split] = np.array([tidy(text) for text, _ in stored[split]], object)
                splits[split] = [tables.Record(n, row[1]) for n, row in enumerate(stored[split])]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"cannot read {file} ({error}); fetch it again.") from None
        return tables.as_rows(tables.source_of(splits, [], noun="examples"), texts)

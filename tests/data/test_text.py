"""Tables of texts, their tokens, and the named sets of text."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stabgap
from stabgap.data import text
from stabgap.data.readers.datasets import Text
from stabgap.data.sets import intents
from stabgap.data.task_stream import prepare
from stabgap.resolve.inspect import inspect_data
from stabgap.resolve.runs import resolve_one
from support.encoders import SPECIAL, WORDS, sentences, write_csv
from support.inputs import CPU, refusal

pytestmark = pytest.mark.usefixtures("tiny_hub")
ROWS = [*sentences(4), ('my "card", the\npin; café', "cards"), ("NA", "fees")]
HEADER = ["text", "label"]


def read(file, **data):
    """Each split's (text, label) pairs."""
    config = resolve_one({"data": {"path": file.name, **data}}, file.parent).data
    assert config.name == "text"
    return pairs(Text(config).load(file))


def pairs(source):
    return [
        sorted(zip(s.table[s.positions], np.array(source.classes)[s.labels].tolist(), strict=True))
        for s in (source.train, source.test, source.validation)
        if s
    ]


def failure(file, **data):
    with pytest.raises(stabgap.DataError) as caught:
        read(file, name="text", **data)
    return str(caught.value)


def json_lines(file, header, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(dict(zip(header, r, strict=True))) + "\n" for r in rows))
    return file


def parquet(file, header, rows):
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist([dict(zip(header, r, strict=True)) for r in rows]), file)
    return file


WRITERS = {"csv": write_csv, "jsonl": json_lines, "parquet": parquet}
WRITERS["tsv"] = lambda *given: write_csv(*given, delimiter="\t")


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_is_split_by_file_or_by_column(tmp_path, suffix):
    write, train, test = WRITERS[suffix], ROWS[1::2], ROWS[::2]
    write(tmp_path / f"set/train.{suffix}", HEADER, train)
    write(tmp_path / f"set/test.{suffix}", HEADER[::-1], [row[::-1] for row in test])
    marked = [(*row, "train") for row in train] + [(*row, "test") for row in test]
    one = write(tmp_path / f"one.{suffix}", ["Utterance", "intent", "split"], marked)
    assert read(tmp_path / "set") == read(one) == [sorted(train), sorted(test)]


def test_a_list_is_read_as_windows_and_spreadsheets_save_it(tmp_path):
    rows = [[], ["id", *HEADER], *([n, f" {t} ", y] for n, (t, y) in enumerate(ROWS)), [""] * 3]
    file = write_csv(tmp_path / "set.csv", ["Questions, March"], rows, delimiter=";")
    saved = file.read_text("utf-8").replace("\n", "\r\n").replace("é", "e\u0301")
    saved = saved.replace("my ", "my\xa0")
    file.write_bytes(saved.encode("utf-8-sig"))
    assert read(file) == [sorted(ROWS)]


def test_hugging_faces_class_names_are_used_in_their_order(tmp_path):
    features = {"info": {"features": {"label": {"names": ["rates", "cards"]}}}}
    table = pa.table({"text": ["my rate", "my card"], "label": [0, 1]})
    file = tmp_path / "set.parquet"
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), file)
    source = Text(Text.Config(name="text")).load(file)
    assert source.classes == ["rates", "cards"]
    assert pairs(source) == [[("my card", "cards"), ("my rate", "rates")]]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "text,label\nhello,a\n,b\n", "line 3, column text: the text is missing"),
        ("a.csv", "text,label\nhello,a\nbye,\n", "line 3: the label is missing"),
        ("a.csv", "text,label\nhello, you,a\n", "line 2: 3 cells for 2 columns"),
        ("a.csv", 'text,label\n"hello,a\nbye,b\n"so",a\n', "line 2: ',' expected"),
        ("a.csv", "first,second,label\nhello,you,a\n", "set data.text_column"),
        ("a.csv", "text,mood\nhello,a\n", "set data.label_column"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", '{"text": "a", "label": "a"}\n{"text": \n', "line 2 is not one JSON object"),
        ("a.jsonl", '{"text": "a", "label": ["a", "b"]}\n', "multi-label"),
        ("a.jsonl", '{"text": "a", "y": 1}\n' * 50 + '{"split": "test"}', "line 51 has a split"),
        ("a.jsonl", '{"text": ["a"], "label": "a"}\n', "['a'] is not a text"),
    ],
    ids=lambda value: value[:30],
)
def test_what_could_be_misread_is_refused_with_its_place(tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    assert said in failure(tmp_path / name)


def test_quotation_marks_can_be_part_of_the_text(tmp_path):
    (file := tmp_path / "a.tsv").write_text('sentence\tlabel\n"Hi" he said\t0\nbye\t1\n')
    assert "data.quoted: false" in failure(file)
    assert read(file, quoted=False) == [[('"Hi" he said', "0"), ("bye", "1")]]


def test_a_table_with_texts_and_embeddings_must_say_which_it_is(tmp_path):
    file = parquet(tmp_path / "a.parquet", [*HEADER, "embedding"], [("hi", "a", [0.5, 1.5])])
    assert refusal({"data": {"path": str(file)}})[0] == "data.name"


def test_texts_are_tokenised_once_and_those_that_are_cut_are_counted(tmp_path, cache, monkeypatch):
    rows = sentences()
    write_csv(tmp_path / "set/train.csv", HEADER, rows[1::2])
    write_csv(tmp_path / "set/test.csv", HEADER, rows[::2])
    tokenised, tokenise = [], text.Tokenizer.__call__
    monkeypatch.setattr(
        text.Tokenizer, "__call__", lambda self, t: tokenised.extend(t) or tokenise(self, t)
    )
    spec = {"data": {"path": "set", "max_tokens": 10}}
    (summary,) = inspect_data(spec, tmp_path)
    data = prepare(resolve_one(spec | {"seed": 1}, tmp_path), tmp_path, CPU)
    assert sorted(tokenised) == sorted(sentence for sentence, _ in rows)

    cut = sum(len(sentence.split()) + 2 > 10 for sentence, _ in rows[1::2])
    assert summary["inputs"] == "of texts of up to 10 tokens"
    assert f"{cut} of 24 training examples were cut at 10 tokens" in summary["notes"][0]
    (batch,) = data.train.batches([np.arange(24)])
    for row, (sentence, _) in zip(batch.tolist(), rows[1::2], strict=True):
        words = [[*SPECIAL, *WORDS][token] for token in row if token != text.PADDING]
        assert words == ["[CLS]", *sentence.split()[:8], "[SEP]"]


def test_banking77_is_downloaded_and_read(tmp_path, host, monkeypatch):
    folder = host.folder / "PolyAI-LDN/task-specific-datasets/master/banking_data"
    train, test = [("b", "card_fee"), ("a", "Refund"), ("c", "why?")], [("\nd", "Refund")]
    write_csv(folder / "train.csv", ["text", "category"], train)
    write_csv(folder / "test.csv", ["text", "category"], test)
    monkeypatch.setattr(intents, "_GITHUB", host.url.rstrip("/"))
    dataset = intents.Banking77(resolve_one({"data": "banking77"}).data)
    with pytest.raises(stabgap.DataError, match="wrong checksum"):
        dataset.load(tmp_path / "banking77")
    monkeypatch.setattr(dataset, "checksums", dict.fromkeys(dataset.checksums))
    source = dataset.load(tmp_path / "banking77")
    assert source.classes == ["Refund", "card_fee", "why?"]
    assert pairs(source) == [sorted(train), [("d", "Refund")]]


def test_clinc150_is_the_same_from_its_published_file_and_from_json_lines(tmp_path):
    splits = {"train": ROWS[:16], "val": ROWS[16:17], "test": ROWS[17:]}
    (tmp_path / "data_full.json").write_text(json.dumps(splits | {"oos_test": [["so", "oos"]]}))
    for split, rows in splits.items():
        json_lines(tmp_path / f"lines/{split}.jsonl", ["text", "intent"], rows)
    dataset = intents.Clinc150(
        resolve_one({"data": "clinc150", "evaluation.split": "validation"}).data
    )
    expected = [sorted(splits[split]) for split in ("train", "test", "val")]
    assert pairs(dataset.load(tmp_path)) == pairs(dataset.load(tmp_path / "lines")) == expected

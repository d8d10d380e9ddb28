"""Tiny transformers models, saved as a downloaded folder is, and data for them."""

import csv

import numpy as np
import pytest
import torch

from stabgap.nets.backbones import hugging_face

TOPICS = {
    "cards": ["card", "pin", "plastic"],
    "fees": ["fee", "charge", "cost"],
    "loans": ["loan", "borrow", "debt"],
    "rates": ["rate", "euro", "exchange"],
}
FILLERS = ["my", "the", "what", "is", "please", "why"]
WORDS = [*FILLERS, *(word for words in TOPICS.values() for word in words)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES["intermediate_size"] = 16


def sentences(each=12, seed=0):
    """Distinct (text, label) pairs of 3 to 14 words."""
    rng, found = np.random.default_rng(seed), {}
    for number, (label, words) in enumerate(TOPICS.items(), 1):
        while len(found) < number * each:
            chosen = [*rng.choice(words, 3), *rng.choice(FILLERS, rng.integers(12))]
            found[" ".join(rng.permutation(chosen))] = label
    return list(found.items())


def write_csv(file, header, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as opened:
        csv.writer(opened, **options).writerows([*filter(None, [header]), *rows])
    return file


def save_text_model(folder, kind="bert", *, class_token=True, **options):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: n for n, word in enumerate([*SPECIAL, *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    marks = {"cls_token": "[CLS]", "sep_token": "[SEP]"} if class_token else {}
    if class_token:
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", model_max_length=24, **marks
    ).save_pretrained(folder)
    usual = SIZES | {"vocab_size": len(vocabulary), "max_position_embeddings": 32}
    return _save(folder, kind, usual | {"pad_token_id": 0} | options)


def save_image_model(folder, kind, processor, **options):
    processor.save_pretrained(folder)
    return _save(folder, kind, options)


def _save(folder, kind, options):
    from transformers import AutoConfig, AutoModel

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        AutoModel.from_config(AutoConfig.for_model(kind, **options)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """A folder with a two-block BERT that pools by the mean, as sentence-transformers' do."""
    folder = save_text_model(tmp_path_factory.mktemp("bert"), initializer_range=0.2)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


@pytest.fixture
def tiny_hub(tiny_bert, monkeypatch):
    """Every model on the hub is the tiny BERT, so that a default backbone needs no network."""
    monkeypatch.setattr(hugging_face, "_downloaded", lambda *_: tiny_bert)

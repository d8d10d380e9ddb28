"""Follow distilgpt2 through two domains of text. Usage: language_model.py [FOLDER]

It is trained on Python's language reference and then on Python's library code, both of which come
with Python. The model is downloaded from Hugging Face (350 MB). This needs the extra `hf`.

The lines marked with + are all that measuring it takes.
"""

import argparse
import inspect
import random
import sys
import tempfile
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from stabgap.integrations.transformers import MonitorCallback  # +

MODEL, TOKENS, BATCH, UPDATES, HELD_OUT = "distilbert/distilgpt2", 64, 4, 32, 24


def pieces(text, tokenizer):
    """Cut a text into pieces. Return some of its first four fifths, and some of the rest."""
    ids = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    cuts = [ids[start : start + TOKENS] for start in range(0, len(ids) - TOKENS, TOKENS)]
    examples = [{"input_ids": cut, "labels": cut} for cut in cuts]
    border, draw = len(examples) * 4 // 5, random.Random(0).sample
    return draw(examples[:border], BATCH * UPDATES), draw(examples[border:], HELD_OUT)


def main(folder=None):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL),
    )
    prose = " ".join(topics[name] for name in ("types", "specialnames"))
    train, held_out = zip(
        *(pieces(text, tokenizer) for text in (prose, inspect.getsource(argparse))), strict=True
    )

    callback = MonitorCallback(folder, held_out, name="two-domains", variant="distilgpt2")  # +
    for domain in train:
        with tempfile.TemporaryDirectory() as scratch:
            args = TrainingArguments(
                scratch,
                max_steps=UPDATES,
                per_device_train_batch_size=BATCH,
                learning_rate=3e-4,
                save_strategy="no",
                report_to="none",
            )
            Trainer(model, args, train_dataset=domain, callbacks=[callback]).train()  # +
    return callback.rows


if __name__ == "__main__":
    main(*sys.argv[1:2])

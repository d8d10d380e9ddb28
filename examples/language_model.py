"""Follow distilgpt2 through two domains of text. Usage: language_model.py [FOLDER]

It trains on the prose of Python's manual, and then on Python's source code with some of the prose
replayed. Both texts come with Python. The model is downloaded from Hugging Face, and the extra
`hf` is needed. The lines marked with + are all that measuring it takes.
"""

import argparse
import inspect
import random
import sys
import tempfile
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from stabgap.integrations.transformers import MonitorCallback  # +

MODEL, TOKENS, BATCH, UPDATES, HELD_OUT = "distilbert/distilgpt2", 48, 4, 24, 16


def split(text, tokenizer):
    """Cut a text into pieces. Train on some of its first four fifths, and hold out later ones."""
    ids = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    pieces = [ids[start : start + TOKENS] for start in range(0, len(ids) - TOKENS, TOKENS)]
    examples = [{"input_ids": piece, "labels": piece} for piece in pieces]
    border, draw = len(examples) * 4 // 5, random.Random(0).sample
    return draw(examples[:border], BATCH * UPDATES), draw(examples[border:], HELD_OUT)


def main(folder=None):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # On a GPU, transformers would otherwise fetch kernels from the hub, and run their code.
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    prose, held_out_prose = split(topics["specialnames"], tokenizer)
    code, held_out_code = split(inspect.getsource(argparse), tokenizer)
    replayed = len(code) // 4

    monitor = MonitorCallback(folder, [held_out_prose, held_out_code], name="two-domains")  # +
    for domain in (prose, code[replayed:] + prose[:replayed]):
        with tempfile.TemporaryDirectory() as scratch:
            args = TrainingArguments(
                scratch,
                max_steps=UPDATES,
                per_device_train_batch_size=BATCH,
                learning_rate=3e-4,
                save_strategy="no",
                report_to="none",
            )
            Trainer(model, args, train_dataset=domain, callbacks=[monitor]).train()  # +

    print("updates on code   loss on prose")
    for row in monitor.scalars:
        if (row["name"], row["cadence"]) == ("loss_task_1", "step"):
            print(f"{row['step'] - UPDATES:15}   {row['value']:13.2f}")
    switch = next(row for row in monitor.switches if row["cadence"] == "step")
    print(
        f"Next-token accuracy on prose: {switch['before']:.1%} before the switch, "
        f"{switch['lowest']:.1%} after {switch['lowest_step']} updates, "
        f"{switch['after']:.1%} at the end."
    )


if __name__ == "__main__":
    main(*sys.argv[1:2])

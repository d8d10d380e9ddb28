"""Fine-tuning MiniLM on Banking77, against a plain script on transformers' Trainer.

Each contender loads the model, trains on the same batches with AdamW, and scores the test texts.
The script is handed its tokens, so only stabgap pays for reading and tokenising.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial

import torch
import transformers

import stabgap
from workload import hardware

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, RATE, MAX_TOKENS, CLASSES = 32, 5e-5, 128, 77
SEEN = []


@stabgap.register("recorded")
class Recorded(stabgap.Method):
    """Fine-tuning that notes its examples, in the order in which it trains on them."""

    def before_step(self, batch):
        for row, label in zip(batch.x.tolist(), batch.y.tolist(), strict=True):
            SEEN.append({"input_ids": [token for token in row if token >= 0], "labels": label})


def ours(arguments, method="finetune"):
    data = {"name": "banking77", "max_tokens": MAX_TOKENS, "test_per_class": 1}
    spec = {
        "data": data | {"train_per_class": arguments.per_class},
        "scenario": {"tasks": 1},
        "model": f"hf/{MODEL}",
        "method": method,
        "memory": {"per_class": 0},
        "training": {"epochs": 1, "batch_size": BATCH_SIZE, "lr": RATE, "clip_norm": 1},
        "evaluation": {"classifiers": ["head"], "first_steps": 0},
        "keep_weights": "none",
        "resources": {"cpus": arguments.threads, "gpus": 0},
    }
    list(stabgap.train(spec, data_root=arguments.data_root))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def script(arguments, padding):
    torch.set_num_threads(arguments.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=CLASSES, use_kernels=False
    )
    length = MAX_TOKENS if padding == "max_length" else None
    collator = transformers.DataCollatorWithPadding(tokenizer, padding, length)
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            learning_rate=RATE,
            weight_decay=0.01,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = InOrder(model, options, collator, train_dataset=SEEN)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        trainer.predict(SEEN[:CLASSES])  # as many texts as stabgap scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default=".", help="the folder that holds banking77/")
    parser.add_argument("--per-class", type=int, default=5, help="training texts of each class")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(hardware(), flush=True)
    ours(arguments, "recorded")  # which also fetches the data and the model
    contenders = {
        "stabgap": partial(ours, arguments),
        "Trainer, dynamic padding": partial(script, arguments, "longest"),
        f"Trainer, padded to {MAX_TOKENS}": partial(script, arguments, "max_length"),
    }
    times = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, contender in contenders.items():
            started = time.process_time()
            contender()
            times[name].append(time.process_time() - started)
    print(f"{len(SEEN)} texts, in CPU seconds:")
    for name, found in times.items():
        ratio = statistics.mean(found) / statistics.mean(times["stabgap"])
        print(f"{name}: {', '.join(f'{s:.1f}' for s in found)}; {ratio:.2f}× stabgap's")


if __name__ == "__main__":
    main()

"""The callbacks for transformers' and Lightning's trainers, on tiny models with random weights."""

import re
import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evaluation.test_monitor_steps import events, table
from stabgap import StabgapError
from stabgap.runs.folder import read
from support.tiny_runs import changed, weights

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Crash(Exception):
    pass


def at(rows, **wanted):
    return [row for row in rows if wanted.items() <= row.items()]


def texts(stride, count):
    """A domain's texts count upwards by its stride. They differ in length."""
    return [[1 + (n + stride * i) % 15 for i in range(5 + n % 3)] for n in range(count)]


def padded(examples):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(e["input_ids"]) for e in examples], True)
    labels = ids.masked_fill(ids == 0, -100)
    if "label" in examples[0]:
        labels = torch.tensor([example["label"] for example in examples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def domain(stride, count):
    return [{"input_ids": text, "source": "unused"} for text in texts(stride, count)]


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0))


def train(model, data, folder, *callbacks, crash_at=None, resume=None, collator=padded):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Crashes(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == crash_at:
                raise Crash

    args = TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.03,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(model, args, collator, data, callbacks=[*callbacks, Crashes])
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))


@pytest.fixture(scope="module")
def two_domains(tmp_path_factory):
    from stabgap.integrations.transformers import MonitorCallback

    home, model = tmp_path_factory.mktemp("domains"), gpt()
    callback = MonitorCallback(home / "run", [domain(1, 6), domain(2, 6)])
    for stride in (1, 2):
        train(model, domain(stride, 16), home / str(stride), callback)
    return home / "run", model, callback


def test_a_language_model_is_scored_on_its_next_tokens_and_trains_as_without(two_domains, tmp_path):
    folder, model, callback = two_domains
    unwatched = gpt()
    for stride in (1, 2):
        train(unwatched, domain(stride, 16), tmp_path / str(stride))
    assert not changed(weights(model), weights(unwatched))

    last = {"cadence": "epoch", "step": 16}
    for task in (1, 2):
        ids = [torch.tensor(text) for text in texts(task, 6)]
        logits = torch.cat([model.eval()(text[None]).logits[0, :-1] for text in ids]).detach()
        following = torch.cat([text[1:] for text in ids])
        (row,) = at(table(folder, "task_metrics"), **last, eval_task=task)
        assert row["acc"] == pytest.approx(float((logits.argmax(1) == following).double().mean()))
        (loss,) = at(table(folder, "scalars"), **last, name=f"loss_task_{task}")
        assert loss["value"] == pytest.approx(float(F.cross_entropy(logits, following)), rel=1e-5)
    assert [(row["step"], row["task_end"]) for row in callback.rows] == [
        *[(4, False), (8, True), (12, False), (16, True)]
    ]
    steps = [row["step"] for row in at(table(folder, "metrics"), cadence="step")]
    assert steps == [4, 8, 9, 10, 11, 12, 14, 16]
    assert read(folder).finished and len(read(folder).switches) == 2


def test_a_trainer_resumes_the_run_from_its_own_checkpoints(two_domains, tmp_path):
    from stabgap.integrations.transformers import MonitorCallback

    def new():
        return MonitorCallback(tmp_path / "run", [domain(1, 6), domain(2, 6)])

    model = gpt()
    with pytest.raises(Crash), new() as callback:
        train(model, domain(1, 16), tmp_path / "1", callback)
        train(model, domain(2, 16), tmp_path / "2", callback, crash_at=3)
    with pytest.raises(Crash), new() as callback:  # within an epoch
        train(gpt(), domain(2, 16), tmp_path / "2", callback, crash_at=5, resume=2)
    train(gpt(), domain(2, 16), tmp_path / "2", new(), resume=4)  # at an epoch's end
    assert events(tmp_path / "run") == events(two_domains[0])


def test_a_text_classifier_gets_all_classifiers_and_both_views(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    from stabgap.integrations.transformers import MonitorCallback

    def task(labels, count):
        return [{"input_ids": t, "label": c} for c in labels for t in texts(c + 1, count)]

    torch.manual_seed(0)
    model = BertForSequenceClassification(BertConfig(**SIZES, intermediate_size=8, num_labels=4))
    trains, tests = ([task(labels, n) for labels in ((0, 1), (2, 3))] for n in (4, 3))
    with pytest.raises(StabgapError, match="give train="):
        MonitorCallback(tmp_path / "run", tests, explain=True)
    callback = MonitorCallback(tmp_path / "run", tests, train=trains, explain=True)
    for number, data in enumerate(trains):
        train(model, data, tmp_path / str(number), callback)
    batch = padded(tests[0] + tests[1])
    right = model.eval()(**batch).logits.argmax(1) == batch["labels"]
    assert [row["classifier"] for row in callback.rows[-3:]] == ["head", "nmc", "nmc_oracle"]
    assert callback.rows[-3]["acc"] == pytest.approx(float(right.double().mean()))
    assert {row["view"] for row in read(tmp_path / "run").drop_parts} == {"repair", "cause"}
    with pytest.raises(StabgapError, match="closed, after 2 of the 2 tasks"):
        train(model, trains[0], tmp_path / "more", callback)


def test_a_masked_model_keeps_its_collators_masks_and_is_scored_on_fixed_ones(tmp_path):
    import transformers as hf

    from stabgap.integrations.transformers import MonitorCallback

    words = ["[PAD]", "[MASK]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijk"]
    tokenizer = hf.BertTokenizer({word: number for number, word in enumerate(words)})
    callback, found = MonitorCallback(None, [domain(1, 6)] * 2, already_trained=1), []
    for added in ([], [callback]):
        torch.manual_seed(0)
        model = hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=8))
        masking = hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.9, seed=1)
        train(model, domain(1, 8), tmp_path, *added, collator=masking)
        found.append(weights(model))
    assert not changed(*found)
    again = MonitorCallback(None, [domain(1, 6)] * 2, already_trained=1)
    train(model, domain(1, 2), tmp_path, again, collator=masking)
    ended, begun = (at(c.scalars, name="loss_task_1") for c in (callback, again))
    assert ended[-1]["value"] == begun[0]["value"] < ended[0]["value"]


def points(labels, seed):
    y = torch.tensor(labels).repeat(8)
    noise = torch.randn(len(y), 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(F.one_hot(y, 4) + noise / 2, y)


TRAINS, TESTS = ([points(labels, seed) for labels in ((0, 1), (2, 3))] for seed in (0, 1))


def module(dropout=0.2):
    from lightning import LightningModule

    class Module(LightningModule):
        crash_at = None

        def __init__(self):
            super().__init__()
            body = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(dropout)]
            self.net = nn.Sequential(*body, nn.Linear(8, 4))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            if self.global_step == self.crash_at:
                raise Crash
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    torch.manual_seed(0)
    return Module()


def fit(model, task, *callbacks, folder=None, shuffle=False, resume=None, epochs=2):
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    saving = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] if folder else []
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=[*callbacks, *saving],
        logger=False,
        enable_checkpointing=bool(folder),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TRAINS[task - 1], 4, shuffle), ckpt_path=resume)


lightning_hints = pytest.mark.filterwarnings("ignore:::lightning")


@lightning_hints
def test_lightning_trains_as_without_and_the_head_scores_as_the_module_does(tmp_path):
    from stabgap.integrations.lightning import MonitorCallback

    callback, found = MonitorCallback(tmp_path, TESTS, train=TRAINS), []
    for added in ([], [callback]):
        model = module()
        for task in (1, 2):
            fit(model, task, *added, shuffle=True)
        found.append(weights(model) | {"random": torch.get_rng_state()})
    assert not changed(*found)
    right = [
        (model.eval()(x).argmax(1) == y).double().mean() for x, y in (t.tensors for t in TESTS)
    ]
    last = at(table(tmp_path, "task_metrics"), classifier="head", cadence="epoch", step=8)
    assert [row["acc"] for row in last] == pytest.approx([*map(float, right)])
    steps = at(table(tmp_path, "metrics"), classifier="nmc", cadence="step")
    assert [(row["epoch"], row["step"]) for row in steps] == [
        *[(1, 2), (2, 4), (1, 5), (1, 6), (2, 7), (2, 8)]
    ]
    assert read(tmp_path).finished


@lightning_hints
@pytest.mark.parametrize("start", ["2/epoch=0", "1/epoch=1", "1/epoch=1, with more epochs"])
def test_lightning_resumes_the_run_from_its_own_checkpoints(start, tmp_path):
    from stabgap.integrations.lightning import MonitorCallback

    model, callback = module(0), MonitorCallback(tmp_path / "whole", TESTS)
    for task in (1, 2):
        fit(model, task, callback)
    model, callback = module(0), MonitorCallback(tmp_path / "cut", TESTS)
    fit(model, 1, callback, folder=tmp_path / "1")
    model.crash_at = 3
    with pytest.raises(Crash):
        fit(model, 2, callback, folder=tmp_path / "2")
    assert "Crash" in read(tmp_path / "cut").failure["reason"]

    model, callback = module(0), MonitorCallback(tmp_path / "cut", TESTS)
    checkpoint = tmp_path / f"{start[:9]}.ckpt"
    if start == "1/epoch=1":  # it has nothing left to train
        fit(model, 1, callback, resume=checkpoint)
        fit(model, 2, callback)
    else:
        fit(model, 2, callback, resume=checkpoint, epochs=2 if start == "2/epoch=0" else 4)
    assert events(tmp_path / "cut") == events(tmp_path / "whole")


@lightning_hints
def test_any_score_follows_a_task_that_was_learnt_before(tmp_path):
    from stabgap.integrations.lightning import MonitorCallback

    def confidence(model, test):
        x, y = test.tensors
        return model(x).softmax(1).gather(1, y[:, None]).mean()

    model = module()
    fit(model, 1)
    before = float(confidence(model.eval(), TESTS[0]).detach())
    fit(model.train(), 2, MonitorCallback(tmp_path, TESTS, score=confidence, already_trained=1))
    switch = read(tmp_path).switches[0]
    assert switch["before"] == pytest.approx(before) and switch["lowest"] < before


@pytest.mark.parametrize(
    ("name", "missing", "extra"),
    [("transformers", "accelerate", "hf"), ("lightning", "lightning", "lightning")],
)
def test_a_missing_library_is_named_with_its_install_command(name, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, f"stabgap.integrations.{name}", raising=False)
    with pytest.raises(
        ImportError, match=f"needs {missing}.*pip install.*{re.escape(f'[{extra}]')}"
    ):
        import_module(f"stabgap.integrations.{name}")

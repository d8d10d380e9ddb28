"""A text encoder follows the CPU, and learns in half precision."""

import pytest

import stabgap
from stabgap.spec.keys import nest
from support.encoders import sentences, tiny_bert, write_csv  # noqa: F401
from support.tiny_runs import rows

pytest.importorskip("transformers")


@pytest.fixture
def train(tiny_bert, tmp_path, monkeypatch):  # noqa: F811
    """It is offline, so a model that asked the hub for kernels would fail."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    usual = {
        "data.name": "text",
        "data.path": str(write_csv(tmp_path / "texts.csv", ["text", "label"], sentences(30))),
        "scenario.sizes": [2, 2],
        "model.backbone": f"hf/{tiny_bert}",
        "training.epochs": 3,
        "training.batch_size": 16,
        "evaluation.first_steps": 0,
        "resources.cpus": 1,
    }
    return lambda device, settings: list(stabgap.train(nest(usual | settings), device=device))


def test_frozen_features_score_as_on_the_cpu(train, device):
    """The CPU groups a batch's texts by length, and a GPU pads them all."""
    frozen = {"method.name": "simplecil", "training.precision": "fp32"}
    here, on_cpu = (rows(train(name, frozen), "metrics") for name in (device, "cpu"))
    assert here and [row["acc"] for row in here] == [row["acc"] for row in on_cpu]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fine_tuning_learns(train, device, precision):
    found = train(device, {"training.precision": precision, "training.lr": 0.005})
    assert rows(found, "metrics", classifier="nmc")[-1]["acc"] > 0.7
    first_task = [row["value"] for row in rows(found, "losses", task=1)]
    assert first_task[-1] < first_task[0]

"""The defaults of the methods for pretrained networks, and what stored runs keep in their place."""

import pytest

from stabgap.formats.upgrade import posted_spec
from stabgap.resolve.runs import resolve, resolve_one, resolve_stored

VIT = {"data": "cifar100", "model": "timm/vit_tiny_patch16_224", "scenario": {"tasks": 5}}


def as_posted(posted, stored):
    return posted_spec(posted, {resolve(posted)[0].variant: stored})


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda_prompt", "inflora", "sd_lora"])
def test_a_head_that_trains_slowly_starts_from_zeros_unless_it_is_a_cosine_head(method):
    assert resolve_one(VIT | {"method": method}).model.head_init == "zeros"
    assert resolve_one(VIT | {"method": method, "model.head": "cosine"}).model.head_init == "random"


@pytest.mark.parametrize(
    ("settings", "crop"),
    [
        ({}, ("resized_crop", 0)),
        ({"data.augment": "Resized-Crop"}, ("resized_crop", 0)),
        ({"data.augment": "crop_flip"}, ("crop_flip", 4)),
        ({"model.pretrained": False}, ("crop_flip", 4)),
        ({"data": "mnist"}, ("none", 0)),
    ],
    ids=str,
)
def test_a_pretrained_transformer_gets_a_resized_crop_in_place_of_a_padded_one(settings, crop):
    data = resolve_one(VIT | {"method": "l2p"} | settings).data
    assert (data.augment, data.pad) == crop


@pytest.mark.parametrize(
    ("method", "former"),
    [
        ("l2p", {"method.length": 5, "method.chosen": 5, "method.pull": 0.1}),
        ("dualprompt", {"method.pull": 0.1, "training.lr": 0.001}),
    ],
)
def test_a_stored_prompt_run_and_its_posted_spec_keep_pilots_settings(method, former):
    posted = VIT | {"method": method}
    former = former | {
        "method.init": "wide",
        "training.clip_norm": None,
        "training.freeze_old_rows": False,
    }
    then = resolve_one(posted | former | {"model.head_init": "random", "data.augment": "crop_flip"})
    stored = then.model_dump(mode="json")
    del stored["data"]["keep_overlap"], stored["method"]["init"]
    rerun = resolve_one(as_posted(posted, stored))
    for spec in (resolve_stored(stored), rerun):
        assert (spec.method, spec.training, spec.data) == (then.method, then.training, then.data)
        assert spec.model.head_init == "random"


def test_a_stored_sgm_run_keeps_its_optimiser():
    stored = resolve_one({"data": "digits", "method": "sgm"}).model_dump(mode="json")
    del stored["data"]["keep_overlap"], stored["method"]["adamw"], stored["method"]["adamw_lr"]
    rerun = resolve_one(as_posted({"data": "digits", "method": "sgm"}, stored))
    assert not resolve_stored(stored).method.adamw and not rerun.method.adamw

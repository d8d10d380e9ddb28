"""Backbones from transformers: their features are transformers' own."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stabgap
from stabgap import runtime
from stabgap.data.task_stream import prepare
from stabgap.nets.backbones.encoders import group_ends
from stabgap.nets.net import Net
from stabgap.resolve.inspect import inspect_data
from stabgap.resolve.runs import resolve_one
from stabgap.resolve.weights import with_weights_located
from support.encoders import SIZES, save_image_model, save_text_model, sentences, write_csv
from support.inputs import CPU, refusal
from support.tiny_runs import artifacts

PAIRS = sentences(24)
TEXTS = {"name": "text", "path": "texts.csv"}


def ours(root, data, model):
    """Each layer's output for the training examples, and the data."""
    spec = resolve_one({"data": data, "model": model, "scenario": {"tasks": 1}}, root)
    spec = with_weights_located(spec, root)
    stream = prepare(spec, root, CPU)
    net = Net.for_inputs(spec.model, stream.train.shape, CPU).eval()
    with torch.no_grad():
        features, layers = net.embed(*stream.train.batches([np.arange(len(stream.train.labels))]))
    assert len(layers) == spec.model.blocks
    return features, layers


def write_texts(root):
    rows = [(*pair, "train") for pair in PAIRS] + [
        (label, label, "test") for _, label in PAIRS[::24]
    ]
    write_csv(root / "texts.csv", ["text", "label", "split"], rows)


T5 = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1}
TEXT_MODELS = {
    "bert": ({}, lambda tokens: tokens[0]),
    "roberta": ({"pad_token_id": 1}, lambda tokens: tokens[0]),
    "gpt2": ({"class_token": False}, lambda tokens: tokens[-1]),
    "t5": ({"class_token": False} | T5, lambda tokens: tokens.mean(0)),
}


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_a_text_in_a_padded_batch_has_the_features_that_it_has_alone(tmp_path, kind):
    options, pool = TEXT_MODELS[kind]
    folder = save_text_model(tmp_path / "model", kind, **options)
    write_texts(tmp_path)
    features, layers = ours(tmp_path, TEXTS, "hf/model")
    model = transformers.AutoModel.from_pretrained(folder).eval()
    model = model.get_encoder() if kind == "t5" else model
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for row in range(0, len(PAIRS), 7):
        ids = torch.tensor([tokenizer(PAIRS[row][0])["input_ids"]])
        alone = model(input_ids=ids, output_hidden_states=True)
        torch.testing.assert_close(features[row], pool(alone.last_hidden_state[0]))
        torch.testing.assert_close(layers[0][row], pool(alone.hidden_states[1][0]))


@given(st.lists(st.integers(1, 512), min_size=1, max_size=64).map(sorted))
def test_groups_of_like_length_cover_a_batch(lengths):
    ends = group_ends(lengths)
    assert ends == sorted(set(ends)) and ends[0] > 0 and ends[-1] == len(lengths)


def test_a_long_text_is_grouped_apart_from_short_ones():
    assert group_ends([10] * 31 + [100]) == [31, 32]


def write_images(root):
    """Four smooth photographs, whose margins around the crop are odd and even."""
    rng, files = np.random.default_rng(0), []
    for split in ("train", "test"):
        for number, size in enumerate([(300, 260), (261, 343), (256, 256), (415, 280)]):
            file = root / f"set/{split}/{number // 2}/{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype=np.uint8))
            coarse.resize(size, Image.Resampling.BICUBIC).save(file)
            files.append(file)
    return files[:4]


def assert_features_are_transformers(root, source):
    images = [Image.open(file) for file in write_images(root)]
    features, _ = ours(root, {"path": "set", "augment": "none"}, f"hf/{source}")
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    model = transformers.AutoModel.from_pretrained(source).eval()
    with torch.no_grad():
        tower = getattr(model, "vision_model", model)
        output = tower(**processor(images, return_tensors="pt"))
    is_vit = model.config.model_type == "vit"  # whose classifier reads the class token
    expected = output.last_hidden_state[:, 0] if is_vit else output.pooler_output.flatten(1)
    assert (features - expected).abs().max() < 1e-4 * expected.abs().max()


PATCHES = SIZES | {"image_size": 32, "patch_size": 8}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
IMAGE_MODELS = {
    "vit": ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}, PATCHES),
    "dinov2": ("BitImageProcessor", CROPPED, PATCHES | {"image_size": 64}),
    "clip": (
        "CLIPImageProcessor",
        CROPPED | {"resample": 2},
        {"vision_config": PATCHES, "text_config": SIZES},
    ),
    "resnet": (
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}},
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
}


@pytest.mark.parametrize("kind", IMAGE_MODELS)
def test_an_image_encoder_prepares_and_pools_as_its_configuration_says(tmp_path, kind):
    processor, steps, options = IMAGE_MODELS[kind]
    processor = getattr(transformers, processor)(**steps)
    folder = save_image_model(tmp_path / "model", kind, processor, **options)
    assert_features_are_transformers(tmp_path, folder)


@pytest.mark.parametrize(("kind", "precision"), [("resnet", "bf16"), ("mobilenet_v2", "fp32")])
def test_a_cpu_with_bf16_takes_it_unless_the_network_is_for_phones(
    tmp_path, monkeypatch, kind, precision
):
    monkeypatch.setattr(runtime, "cpu_has_bf16", lambda: True)
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor().save_pretrained(tmp_path)
    spec = resolve_one({"data": "digits", "model": str(tmp_path)})
    assert runtime.precision_of(spec, torch.device("cpu")) == precision


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_an_image_encoder_trains_at_another_size_and_is_exported(tmp_path, kind):
    processor, steps, options = IMAGE_MODELS[kind]
    save_image_model(tmp_path / "model", kind, getattr(transformers, processor)(**steps), **options)
    spec = {
        "data": {"name": "digits", "size": "16", "train_per_class": 4, "test_per_class": 2},
        "scenario": {"classes": 4},
        "model": "./model",
        "training": {"epochs": 1},
        "evaluation": {"classifiers": ["head", {"name": "nmc", "layer": 1}]},
    }
    found = list(stabgap.train(spec, data_root=tmp_path, artifacts=tmp_path))
    model = stabgap.load(tmp_path / artifacts(found, "weights")[-1]["path"])
    assert model.spec["data"]["resize"] == {"vit": [16, 16], "resnet": 18}[kind]
    assert model.features(np.zeros((3, 8, 8), np.uint8)).shape == (3, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50"]
)
def test_the_real_image_encoders_give_transformers_features(tmp_path, hub_model, name):
    assert_features_are_transformers(tmp_path, name)


@pytest.mark.slow
def test_the_default_text_encoder_tells_intents_apart_untrained(tmp_path, hub_model):
    rows = [("I lost my card", "card"), ("My card was stolen", "card")]
    rows += [("What is the euro worth?", "rate"), ("Tell me the exchange rate", "rate")]
    write_csv(tmp_path / "texts.csv", ["text", "label"], rows)
    spec = {"data": TEXTS, "method": "simplecil", "scenario": {"tasks": 1}}
    found = list(stabgap.train(spec, data_root=tmp_path, artifacts=tmp_path))
    model = stabgap.load(tmp_path / artifacts(found, "weights")[-1]["path"])
    assert (model.spec["model"]["pooling"], model.spec["data"]["max_tokens"]) == ("mean", 256)
    assert model.predict(["How many dollars for a euro?", "My card is gone"]) == ["rate", "card"]


@pytest.fixture
def copy(tmp_path, tiny_bert):
    write_texts(tmp_path)
    return shutil.copytree(tiny_bert, tmp_path / "model")


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_export_needs_none_of_the_models_files(tmp_path, copy):
    spec = {"data": TEXTS, "model": "./model", "method": "simplecil"}
    found = list(stabgap.train(spec, data_root=tmp_path, artifacts=tmp_path))
    before, _ = ours(tmp_path, TEXTS, "./model")
    shutil.rmtree(copy)
    model = stabgap.load(tmp_path / artifacts(found, "weights")[-1]["path"])
    assert model.spec["model"]["backbone"] == "hf/./model"
    np.testing.assert_allclose(model.features([text for text, _ in PAIRS]), before, atol=1e-5)


def test_frozen_features_are_cached_for_another_class_order(tmp_path, copy, cache):
    def stored(order):
        spec = {"data": TEXTS, "model": "./model", "method": "simplecil"}
        list(stabgap.train(spec | {"scenario": {"class_order": order}}, data_root=tmp_path))
        return {file for file in (cache / "features").glob("*/*") if file.name != "lock"}

    assert len(first := stored("natural")) >= 4
    assert stored(["rates", "cards", "loans", "fees"]) == first


def test_a_models_own_code_is_never_run(tmp_path, copy):
    (copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change_config(copy, auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    ours(tmp_path, TEXTS, "./model")
    change_config(copy, model_type="custom")
    assert "never run" in refusal({"data": TEXTS, "model": str(copy)})[1]
    assert not (tmp_path / "ran").exists()


def test_weights_that_would_start_at_random_are_refused(tmp_path, copy):
    change_config(copy, num_hidden_layers=3)
    with pytest.raises(stabgap.DataError, match=r"has no weights for encoder\.layer\.2"):
        inspect_data({"data": TEXTS, "model": "./model"}, tmp_path)


def test_a_model_whose_features_change_with_padding_is_refused(tmp_path):
    save_text_model(tmp_path / "model", "fnet", initializer_range=0.2)
    write_texts(tmp_path)
    with pytest.raises(stabgap.DataError, match="change with padding"):
        ours(tmp_path, TEXTS, "./model")


def test_what_does_not_fit_is_refused_at_submission(copy):
    model = {"model": str(copy)}
    assert "does not encode images" in refusal({"data": "digits"} | model)[1]
    assert "at most 24 tokens" in refusal({"data": TEXTS | {"max_tokens": 25}} | model)[1]
    assert refusal({"data": TEXTS, "training.compile": True} | model)[0] == "training.compile"
    assert "write hf/a/b" in refusal({"data": TEXTS, "model": "a/b"})[1]
    assert "no /nowhere/config.json" in refusal({"data": TEXTS, "model": "/nowhere"})[1]
    for file in copy.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal({"data": TEXTS} | model)[1]


def test_transformers_weights_on_another_backbone_point_to_hf(tmp_path):
    processor = transformers.ViTImageProcessor()
    save_image_model(tmp_path / "vit", "vit", processor, **PATCHES)
    spec = {"data": "digits", "model": {"backbone": "resnet18", "pretrained": "./vit"}}
    with pytest.raises(stabgap.DataError, match=r"set model\.backbone to hf/.*vit\.$"):
        inspect_data(spec | {"data.size": 32}, tmp_path)


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install -c constraints.txt -e '.[hf]'" in refusal({"data": "banking77"})[1]

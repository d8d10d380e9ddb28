"""Pretrained weights from files, torchvision's host (mocked) and the model hub."""

import argparse
import gzip
import hashlib
import tarfile

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import models

import stabgap
from data.miniatures import split_folders
from stabgap.data.task_stream import prepare
from stabgap.nets.backbones.checkpoints import load_weights, read_tensors
from stabgap.nets.backbones.zoo import pretrained_input
from stabgap.nets.net import Net
from stabgap.resolve.inspect import inspect_data
from support.inputs import CPU, resolved

IMAGENET_MEAN = [0.485, 0.456, 0.406]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 9\n"


def network(backbone, pretrained, side=32):
    model = {"backbone": backbone, "pretrained": pretrained}
    return Net(resolved({"data": "cifar10", "model": model}).model, 3, (side, side), CPU)


def assert_same_features(net, plain):
    x = torch.randn(3, 3, *net.size)
    with torch.no_grad():
        torch.testing.assert_close(net.features([x]), plain.eval()(x), rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A ResNet-18 without its classifier, and the file of its weights with one."""
    model = models.resnet18()
    model(torch.randn(4, 3, 32, 32))  # gives BatchNorm statistics of its own
    torch.save(model.state_dict(), file := tmp_path_factory.mktemp("weights") / "resnet18.pth")
    model.fc = nn.Identity()
    return model, file


def test_weights_come_from_a_local_file(resnet):
    assert_same_features(network("resnet18", str(resnet[1])), resnet[0])


SAVED = {
    "w.safetensors": save_file,
    "w.PT": torch.save,
    "parallel.pth": lambda state, file: torch.save(
        {f"module.{k}": v for k, v in state.items()}, file
    ),
    "best.pth.tar": lambda state, file: torch.save({"epoch": 90, "state_dict": state}, file),
    "last.ckpt": lambda state, file: torch.save({"model": state}, file),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_are_read_as_people_save_them(tmp_path, name):
    SAVED[name](state := {"weight": torch.randn(2, 2)}, tmp_path / name)
    assert resolved({"data": "digits", "model.pretrained": name}).model.weights_file == name
    load_weights(model := nn.Linear(2, 2, bias=False), str(tmp_path / name), None, [])
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda file: None, "No such file"),
        (lambda file: file.touch(), "cannot load"),
        (lambda file: torch.save({"args": argparse.Namespace()}, file), "no named tensors"),
        (lambda file: torch.save(torch.ones(1), file), "cannot load"),
        (lambda file: file.write_text(LFS_POINTER), "is a Git LFS pointer.*git lfs pull"),
        (lambda file: file.write_text("<!DOCTYPE html><title>Drive</title>"), "is a web page"),
        (lambda file: file.write_text("Not Found"), "cannot load"),
        (lambda file: file.write_bytes(gzip.compress(b"weights")), "is compressed"),
        (lambda file: file.write_bytes(tarfile.TarInfo("w.pth").tobuf()), "is a tar archive"),
        (lambda file: file.mkdir(), "is a folder without model.safetensors"),
    ],
)
def test_a_file_that_holds_no_weights_is_named(tmp_path, write, words):
    write(tmp_path / "w.pt")
    with pytest.raises(stabgap.DataError, match=words):
        read_tensors(str(tmp_path / "w.pt"))


def test_another_networks_weights_are_refused_even_if_they_include_this_ones(resnet, tmp_path):
    deeper = torch.load(resnet[1]) | {"layer1.2.conv1.weight": torch.zeros(64, 64, 3, 3)}
    torch.save(deeper, tmp_path / "resnet34.pth")
    with pytest.raises(stabgap.DataError, match=r"does not fit.*layer1\.2\.conv1"):
        network("resnet18", str(tmp_path / "resnet34.pth"))
    for backbone in ("mobilenet_v2", "timm/test_vit"):
        with pytest.raises(stabgap.DataError, match=r"model\.pretrained"):
            network(backbone, str(resnet[1]))


def test_true_fetches_torchvisions_weights_or_says_what_to_do(resnet, host, tmp_path, monkeypatch):
    name = f"resnet18-{hashlib.sha256(resnet[1].read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(models.ResNet18_Weights.IMAGENET1K_V1.value, "url", host.url + name)
    with pytest.raises(stabgap.DataError, match=r"could not be fetched.*name a hub model"):
        network("resnet18", True)
    (host.folder / name).symlink_to(resnet[1])
    inspect_data(
        {"data": "digits", "model": {"backbone": "resnet18", "pretrained": True}}, tmp_path
    )
    (host.folder / name).unlink()  # so `data check` must have fetched them
    assert_same_features(network("resnet18", True), resnet[0])


@pytest.mark.parametrize(("name", "side"), [("test_vit", 160), ("test_convnext", 32)])
def test_a_timm_model_takes_every_weight_of_a_file_but_the_classifier(tmp_path, name, side):
    plain = timm.create_model(name, num_classes=7)
    with torch.no_grad():  # a norm layer that was left out would otherwise pass as loaded
        for parameter in plain.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    save_file(plain.state_dict(), file := tmp_path / "w.safetensors")
    plain.reset_classifier(0)
    assert_same_features(network(f"timm/{name}", str(file), side), plain)


def test_a_transformers_position_embedding_is_rescaled_as_timm_does(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), file := tmp_path / "w.safetensors")
    source = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(file)}}
    plain = timm.create_model("test_vit", img_size=32, num_classes=0, **source)
    assert_same_features(network("timm/test_vit", str(file), 32), plain)


def test_a_runs_own_weights_can_start_another_run_from_a_path_under_the_data_root(tmp_path):
    data = {"name": "digits", "size": 32, "train_per_class": 4, "test_per_class": 1}
    spec = {"data": data, "model": "timm/test_vit", "scenario.classes": 2, "training.epochs": 1}

    def weights_after(spec):
        events = stabgap.train(spec, artifacts=tmp_path, data_root=tmp_path, device="cpu")
        return [event.data["path"] for event in events if event.kind == "artifact"][-1]

    first = weights_after(spec)
    second = weights_after(spec | {"model.pretrained": first, "seed": 1, "training.lr": 1e-9})
    before, after = (
        {k: t for k, t in load_file(tmp_path / path).items() if not k.startswith(("fc.", "nmc."))}
        for path in (first, second)
    )
    assert any(name.endswith("pos_embed") for name in before)
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize(
    ("backbone", "pretrained", "size", "mean"),
    [
        ("resnet18", False, None, [0.4914, 0.4822, 0.4465]),
        ("resnet18", True, 224, IMAGENET_MEAN),
        ("resnet18", "mine.pth", 224, IMAGENET_MEAN),
        ("resnet50", "timm/resnet50.a1_in1k", 224, IMAGENET_MEAN),
        ("efficientnet_b4", True, 380, IMAGENET_MEAN),
        ("timm/vit_base_patch16_384", True, 384, [0.5, 0.5, 0.5]),
        ("timm/vit_small_patch16_224", "mine.pth", 224, [0.5, 0.5, 0.5]),
        ("timm/vit_small_patch16_224", "timm/vit_small_patch16_224.dino", 224, IMAGENET_MEAN),
    ],
)
def test_weights_bring_their_input_size_and_normalisation(backbone, pretrained, size, mean):
    model = {"backbone": backbone, "pretrained": pretrained}
    data = resolved({"data": "cifar10", "model": model}).data
    assert (data.size, data.mean) == (size, mean)
    assert resolved({"data": {"name": "cifar10", "size": 64}, "model": model}).data.size == 64


def test_every_older_timm_name_brings_the_input_of_the_weights_that_it_stands_for():
    older = {old: new for old, new in timm.models.get_deprecated_models().items() if new}
    assert len(older) > 100
    for old, new in older.items():
        try:
            listed = timm.models.get_pretrained_cfg(new)
        except RuntimeError:  # timm points some at weights that it has since renamed
            with pytest.raises(stabgap.SpecError, match="timm has no weights"):
                resolved({"data": "cifar10", "model": f"timm/{old}"})
            continue
        found = pretrained_input({"model.backbone": f"timm/{old}", "model.pretrained": True})
        expected = [listed.input_size[-1], list(listed.mean), list(listed.std)]
        assert [found[f"data.{key}"] for key in ("size", "mean", "std")] == expected, old


def test_an_older_name_of_a_transformer_has_its_normalisation_and_takes_another_size():
    model = {"backbone": "timm/vit_tiny_patch16_224_in21k", "pretrained": True}
    data = resolved({"data": "cifar10", "model": model}).data
    assert data.mean == data.std == [0.5] * 3
    net = network("timm/vit_tiny_patch16_224_in21k", False, 32)
    assert net.features([torch.zeros(1, 3, 32, 32)]).shape == (1, 192)


def test_pretrained_on_a_folder_brings_the_imagenet_recipe():
    spec = resolved("{data.path: photos, model.pretrained: true}")
    assert (spec.data.size, spec.data.resize, spec.data.augment) == (224, 256, "resized_crop")
    assert resolved("{data: digits, model.pretrained: true}").model.backbone == "resnet18"


@pytest.mark.slow
def test_a_hub_model_gives_the_features_that_timm_gives(hub_model):
    plain = timm.create_model(hub_model.removeprefix("timm/"), pretrained=True, num_classes=0)
    for choice in (("resnet18", hub_model), (hub_model, True), ("timm/resnet18", hub_model)):
        assert_same_features(network(*choice, 224), plain)
    with pytest.raises(stabgap.DataError, match="does not fit"):
        network("resnet50", hub_model)


@pytest.mark.slow
def test_pretrained_resnet18_trains_through_the_service_with_and_without_slow_learner(
    sqlite_service, hub_model, tmp_path
):
    options = {"train": 6, "test": 3, "suffix": "jpg", "size": (260, 340), "noise": 30}
    folder = split_folders(sqlite_service.folder / "photographs", "abcd", **options)
    experiment = sqlite_service.finish(
        {
            "data": {"path": folder.name, "interpolation": "bilinear"},
            "model": {"backbone": "resnet18", "pretrained": hub_model},
            "memory": {"per_class": 3},
            # Enough to leave chance, where the CPU's rounding decides whether the loss falls.
            "training": {"epochs": 4, "batch_size": 6, "lr": 0.1},
            "sweep": {"training.backbone_lr_factor": [1, 0.1]},
            "resources": {"cpus": 1},
        }
    )
    assert [run["status"] for run in experiment["runs"]] == ["succeeded"] * 2, experiment
    start, moved = read_tensors(hub_model)["layer4.1.conv2.weight"], []
    for run in experiment["runs"]:
        assert sqlite_service.client.run(run["id"])["spec"]["data"]["size"] == 224
        rows = sqlite_service.rows(
            f"SELECT classifier, acc FROM results WHERE run_id = {run['id']}"
        )
        assert {row["classifier"]: row["acc"] for row in rows}["nmc"] >= 0.75
        query = "SELECT value FROM losses WHERE run_id = :id ORDER BY task, epoch"
        losses = [row["value"] for row in sqlite_service.rows(query, id=run["id"])]
        assert losses[3] < 0.75 * losses[0]
        assert losses[7] < 0.75 * losses[4]
        export = sqlite_service.client.request("GET", f"/v1/runs/{run['id']}/export")
        (file := tmp_path / f"{run['id']}.safetensors").write_bytes(export.content)
        moved.append(
            float((load_file(file)["layer4.1.conv2.weight"] - start).norm() / start.norm())
        )
    assert 0 < 3 * moved[1] < moved[0] < 0.1


def test_a_mean_of_0_and_a_std_of_1_give_a_pretrained_network_the_bare_pixels(tmp_path):
    torch.save(timm.create_model("test_vit", img_size=8).state_dict(), tmp_path / "w.pt")
    data = {"name": "digits", "size": 8, "mean": [0], "std": [1]}
    spec = resolved({"data": data, "model": {"backbone": "timm/test_vit", "pretrained": "w.pt"}})
    pipeline = prepare(spec, tmp_path, CPU).test.pipeline
    pixels = torch.arange(4 * 64, dtype=torch.uint8).view(4, 8, 8, 1)
    torch.testing.assert_close(pipeline.plain(pixels), pixels.permute(0, 3, 1, 2) / 255)

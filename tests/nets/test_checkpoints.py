"""Checkpoints as training tools and self-supervised code save them."""

import argparse
import collections
import os
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import stabgap
from stabgap.nets.backbones.checkpoints import load_weights
from stabgap.resolve.weights import try_weights
from support.inputs import resolved


class Attributes(dict):
    """As Lightning's `AttributeDict` and mmengine's `ConfigDict`."""


class Node:
    """As OmegaConf's, which knows its parent."""

    def __init__(self, parent=None):
        self.parent, self.types = parent, collections.defaultdict(list, a=[int])
        self.children = [] if parent else [Node(self), Node(self)]


def cnn(classifier=None):
    layers = {"conv1": nn.Conv2d(3, 4, 3), "bn1": nn.BatchNorm2d(4), "relu": nn.ReLU()}
    layers |= {"layer1": nn.Sequential(BasicBlock(4, 4)), "fc": classifier or nn.Identity()}
    return nn.Sequential(collections.OrderedDict(layers))


def vit():
    return timm.models.VisionTransformer(16, 8, num_classes=0, embed_dim=8, depth=2, num_heads=1)


def drawn(model):
    return {k: torch.randn_like(t) if t.ndim else t for k, t in model.state_dict().items()}


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def loads(model, file, key=None):
    note = load_weights(model, str(file), key, ["fc", "head"])
    return model.state_dict(), note


MLP = {"0.weight": torch.ones(4, 4), "2.weight": torch.ones(9, 4)}
BESIDE = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs")),
    "best": np.float64(1),
    "history": np.arange(3),
    "hyper_parameters": Attributes(lr=0.1, config=Node()),
    "recent": collections.deque([1, 2]),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(4)}}, "param_groups": [{"lr": 1}]},
}
# Each takes the wanted weights, and others of the same shapes.
TOOLS = {
    "tutorial": (lambda w, _: {"epoch": 3, "model_state_dict": w}, None, "model_state_dict."),
    "timm": (lambda w, ema: {"state_dict_ema": ema, "state_dict": w}, None, "state_dict."),
    "timm's average": (
        lambda w, live: {"state_dict": live, "state_dict_ema": under("module.", w)},
        "state_dict_ema",
        "state_dict_ema.module.",
    ),
    "torchvision": (lambda w, ema: {"model_ema": ema, "model": w}, None, "model."),
    "lightning": (lambda w, _: {"state_dict": under("model.", w)}, None, "state_dict.model."),
    "compiled ddp": (lambda w, _: {"net": under("_orig_mod.module.", w)}, None, "net.module."),
    "compiled block": (
        lambda w, _: {"net": {k.replace("layer1.0", "layer1.0._orig_mod"): w[k] for k in w}},
        None,
        "net.",
    ),
    "moco": (
        lambda q, k: {
            "state_dict": under("module.encoder_k.", k)
            | under("module.encoder_q.", q | under("fc.", MLP))
            | {"module.queue": torch.ones(4, 9)}
        },
        "encoder_q",
        "state_dict.module.encoder_q.",
    ),
    "simsiam": (
        lambda w, _: {
            "state_dict": under("module.encoder.", w | under("fc.", MLP))
            | under("module.predictor.", MLP)
        },
        None,
        "state_dict.module.encoder.",
    ),
    "dino": (
        lambda teacher, student: {
            "student": under("module.backbone.", student) | under("module.head.", MLP),
            "teacher": under("backbone.", teacher) | under("head.", MLP),
        },
        "teacher",
        "teacher.backbone.",
    ),
    "equal sets": (lambda w, _: {"online": w, "target": dict(w)}, None, "online."),
    "mmpretrain": (
        lambda w, _: {"state_dict": under("backbone.", w) | under("head.fc.", MLP)},
        None,
        "state_dict.backbone.",
    ),
    "numbered children": (
        lambda w, _: under(
            "backbone.",
            nn.Sequential(*holding(cnn(), w).children())[:-1].state_dict(),
        ),
        None,
        "backbone.",
    ),
    "whole model": (lambda w, _: {"model": holding(cnn(nn.Linear(4, 9)), w)}, None, "model."),
}


def holding(model, weights):
    model.load_state_dict(weights, strict=False)
    return model


@pytest.mark.parametrize("beside", [{}, BESIDE], ids=["alone", "beside objects"])
@pytest.mark.parametrize("tool", TOOLS)
def test_the_wanted_weights_load_and_the_note_names_their_prefix(tmp_path, tool, beside):
    wrap, key, prefix = TOOLS[tool]
    torch.save(wrap(wanted := drawn(cnn()), drawn(cnn())) | beside, file := tmp_path / "w.ckpt")
    loaded, note = loads(cnn(), file, key)
    torch.testing.assert_close(loaded, wanted, rtol=0, atol=0)
    assert f"under the prefix {prefix!r}" in note


@pytest.mark.parametrize(
    "options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}]
)
def test_older_and_newer_pickles_load_with_half_precision_parameters(tmp_path, options):
    wanted = {name: t.half().to(t.dtype) for name, t in drawn(cnn()).items()}
    saved = {name: nn.Parameter(t.half()) if t.ndim else t for name, t in wanted.items()}
    torch.save({"state_dict": saved} | BESIDE, file := tmp_path / "w.pth.tar", **options)
    torch.testing.assert_close(loads(cnn(), file)[0], wanted, rtol=0, atol=0)


def test_maes_decoder_is_left_out_and_named(tmp_path):
    decoder = {"mask_token": torch.ones(1, 1, 4)} | under("decoder_blocks.", MLP)
    torch.save({"model": (wanted := drawn(vit())) | decoder} | BESIDE, file := tmp_path / "w.pth")
    loaded, note = loads(vit(), file)
    torch.testing.assert_close(loaded, wanted)
    assert "Left out: mask_token, decoder_blocks." in note


def test_mmpretrains_names_for_a_transformer_are_understood(tmp_path):
    wanted, names = drawn(vit()), {"cls_token": "cls_token", "pos_embed": "pos_embed"}
    layers = {"patch_embed.proj": "patch_embed.projection", "norm": "ln1"}
    block = {"norm1": "ln1", "attn.qkv": "attn.qkv", "attn.proj": "attn.proj", "norm2": "ln2"}
    block |= {"mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1"}
    layers |= {f"blocks.{n}.{a}": f"layers.{n}.{b}" for n in (0, 1) for a, b in block.items()}
    names |= {f"{a}.{end}": f"{b}.{end}" for a, b in layers.items() for end in ("weight", "bias")}
    saved = {f"backbone.{names[name]}": tensor for name, tensor in wanted.items()}
    torch.save({"state_dict": saved}, file := tmp_path / "w.pth")
    torch.testing.assert_close(loads(vit(), file)[0], wanted)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (None, "2 sets.*student.backbone, teacher.backbone.*model.weights_key"),
        ("backbone", "2 sets"),
        ("teach", "model.weights_key: nothing under 'teach'.*student.backbone, teacher.backbone"),
    ],
)
def test_two_sets_that_fit_need_a_key_that_chooses_one(tmp_path, key, words):
    saved = {name: under("backbone.", drawn(cnn())) for name in ("student", "teacher")}
    torch.save(saved, file := tmp_path / "w.pth")
    with pytest.raises(stabgap.DataError, match=words):
        loads(cnn(), file, key)


def test_a_key_without_a_checkpoint_is_refused():
    with pytest.raises(stabgap.SpecError, match="weights_key chooses within a checkpoint"):
        resolved({"data": "digits", "model": {"pretrained": True, "weights_key": "teacher"}})


def test_a_misfit_under_a_prefix_names_the_tensor(tmp_path):
    saved = under("model.", drawn(cnn()) | {"conv1.weight": torch.ones(4, 1, 3, 3)})
    torch.save({"state_dict": saved}, file := tmp_path / "w.ckpt")
    with pytest.raises(stabgap.DataError, match=r"state_dict.model, they differ in conv1.weight\."):
        loads(cnn(), file)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_file_runs(tmp_path, zipped):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call[0], self.call[1:]

    mark = str(tmp_path / "ran")
    calls = [Call(os.mkdir, mark), Call(exec, f"open({mark!r}, 'w')"), Call(torch.save, 1, mark)]
    saved = {"model": (wanted := drawn(cnn())), "calls": calls}
    torch.save(saved, file := tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(loads(cnn(), file)[0], wanted)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_since_loading_it_runs_it(tmp_path):
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(file := tmp_path / "w.pt")
    with pytest.raises(stabgap.DataError, match="is TorchScript"):
        loads(cnn(), file)


@pytest.mark.parametrize("name", ["w/checkpoint.tar", "w/checkpoint", "./w/epoch.9"])
def test_a_file_is_never_taken_for_a_hub_model_and_check_and_log_agree(tmp_path, name):
    (tmp_path / "w").mkdir()
    weights = timm.create_model("test_vit", img_size=16).state_dict()
    torch.save({"state_dict": under("model.", weights)}, tmp_path / name)
    data = {"name": "digits", "size": 16, "train_per_class": 2, "test_per_class": 1}
    model = {"backbone": "timm/test_vit", "pretrained": name}
    spec = {"data": data, "model": model, "scenario.classes": 2, "training.epochs": 1}
    (note,) = try_weights(resolved(spec), tmp_path, (3, 16, 16))
    assert re.search(f"{Path(name)}, under the prefix 'state_dict.model.'. Left out: head", note)
    events = stabgap.train(spec, data_root=tmp_path, device="cpu")
    assert note in [event.data["message"] for event in events if event.kind == "log"]

"""Batched augmentation against torchvision's, and the corruptions."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as reference

from inputs.miniatures import class_folders, split_folders
from inputs.tools import CPU, loaded, pixels
from stabgap.data.augment import DRAWS, Pipeline, resized_crop_boxes
from stabgap.data.corrupt import corrupt
from stabgap.spec.sections import DataConfig

STATISTICS = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
KINDS = ["gaussian_noise", "contrast", "pixelate", "impulse_noise", "blur"]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def draws(count, seed=1):
    return np.random.default_rng(seed).random((count, DRAWS))


def pipeline(stored, channels=3, **stated):
    return Pipeline(DataConfig(name="x", **STATISTICS, **stated), stored, channels, CPU)


@pytest.mark.parametrize(
    ("stored", "channels", "stated"),
    [
        ((32, 32), 3, {"augment": "crop_flip", "pad": 4}),
        ((32, 32), 3, {"augment": "resized_crop", "pad": 4}),
        ((32, 32), 3, {"augment": "crop_flip", "pad": 4, "size": 16}),
        ((8, 8), 1, {"augment": "resized_crop", "size": 50}),
        ((20, 37), 3, {"augment": "crop_flip", "pad": 2}),
        ((90, 70), 3, {"augment": "resized_crop", "pad": 9, "size": 7}),
        ((64, 64), 3, {"augment": "resized_crop", "size": 56, "resize": (64, 64)}),
    ],
    ids=str,
)
def test_a_batch_matches_torchvision_for_the_same_boxes(stored, channels, stated):
    ours, images = (
        pipeline(stored, channels, **stated),
        torch.from_numpy(noise(64, *stored, channels)),
    )
    pad, expected = stated.get("pad", 0), []
    for image, (top, left, height, width, flip) in zip(images, ours.boxes(draws(64)), strict=True):
        x = reference.pad(image.permute(2, 0, 1).expand(3, -1, -1) / 255, pad)
        assert 0 <= top + pad <= x.shape[1] - height
        assert 0 <= left + pad <= x.shape[2] - width
        x = reference.resized_crop(
            x, top + pad, left + pad, height, width, ours.size, antialias=True
        )
        expected.append(reference.normalize(reference.hflip(x) if flip else x, **STATISTICS))
    batch = ours.augmented(images, draws(64))
    torch.testing.assert_close(batch, torch.stack(expected), atol=1e-4, rtol=0)
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(40, 40), (375, 500), (20, 400)])
def test_boxes_follow_random_resized_crops_law(shape):
    torch.manual_seed(0)
    image, choose = torch.empty(1, *shape), transforms.RandomResizedCrop.get_params
    theirs = np.array([choose(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    ours = resized_crop_boxes(draws(20_000), *shape, 0)
    for column in range(4):
        assert ks_2samp(ours[:, column], theirs[:, column]).pvalue > 0.001
    assert ours[:, 4].mean() == pytest.approx(0.5, abs=0.02)


def test_a_padded_crop_reaches_every_offset_equally():
    boxes = pipeline((32, 32), augment="crop_flip", pad=4).boxes(draws(18_000))
    for column in (0, 1):
        offsets, counts = np.unique(boxes[:, column], return_counts=True)
        assert offsets.tolist() == list(range(-4, 5))
        assert counts == pytest.approx(2000, rel=0.1)


@pytest.fixture
def photographs(tmp_path):
    """Noisy 64 × 96 images."""
    split_folders(tmp_path, size=(64, 96), noise=100)
    return [Image.open(file).convert("RGB") for file in sorted(tmp_path.glob("train/*/*"))]


@pytest.mark.parametrize("resize", [32, [32, 32]])
def test_evaluation_is_torchvisions_resize_and_centre_crop(tmp_path, photographs, resize):
    theirs = [reference.center_crop(reference.resize(image, resize), 28) for image in photographs]
    ours = pixels(loaded(tmp_path, {"path": ".", "size": 28, "resize": resize}).train)
    assert np.abs(ours - np.stack(theirs)).max() <= 1


def test_the_imagenet_recipe_crops_the_whole_photograph_as_torchvision_does(tmp_path, photographs):
    data = {"path": ".", "size": 28, "resize": 32, "pad": 0, "augment": "resized_crop"}
    (batch,) = loaded(tmp_path, data).train.batches([np.arange(6)], np.random.default_rng(1))
    boxes = resized_crop_boxes(draws(6), 64, 96, 0).tolist()
    for ours, image, (*box, flip) in zip(batch, photographs, boxes, strict=True):
        theirs = reference.resized_crop(image, *box, [28, 28])
        theirs = reference.pil_to_tensor(reference.hflip(theirs) if flip else theirs)
        assert torch.equal(ours.round().byte(), theirs)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_higher_severity_does_more_damage(kind, channels):
    image = np.asarray(Image.fromarray(noise(12, 12, 3)).resize((60, 60)))[..., :channels]
    results = [corrupt(image, kind, level, np.random.default_rng(0)) for level in (1, 3, 5)]
    assert {(result.shape, result.dtype) for result in results} == {(image.shape, image.dtype)}
    mild, middling, severe = (np.abs(result.astype(int) - image).mean() for result in results)
    assert 0 < mild < middling < severe


def test_each_corruption_does_what_its_name_says():
    grey, rough = np.full((100, 100, 1), 128, np.uint8), noise(100, 100, 1)
    done = {
        kind: corrupt(grey if "noise" in kind else rough, kind, 3, np.random.default_rng(0))
        for kind in KINDS
    }
    assert done["gaussian_noise"].std() / 255 == pytest.approx(0.18, rel=0.03)
    assert set(np.unique(done["impulse_noise"])) == {0, 128, 255}
    assert (done["impulse_noise"] != 128).mean() == pytest.approx(0.09, abs=0.01)
    assert done["contrast"].std() / rough.std() == pytest.approx(0.2, abs=0.01)
    assert len(np.unique(done["pixelate"], axis=0)) == 40
    assert done["blur"].std() < rough.std() / 3


@pytest.mark.parametrize("loading", ["hold", "stream"])
def test_each_later_task_gets_its_corruption_in_both_splits_for_every_seed(tmp_path, loading):
    class_folders(tmp_path, "abcdefgh", count=5, noise=30)
    data, order = {"path": ".", "size": 16, "loading": loading}, {"class_order": "icarl"}
    clean = loaded(tmp_path, data, scenario=order)
    data |= {"corruptions": ["contrast", "none", "gaussian_noise"]}
    damaged, other_seed = (loaded(tmp_path, data, scenario=order, seed=seed) for seed in (0, 1))
    for split in ("train", "test"):
        before, after, again = (pixels(getattr(d, split)) for d in (clean, damaged, other_seed))
        assert np.array_equal(after, again)
        tasks = [getattr(clean, split).of_classes(clean.classes_of(t)) for t in range(1, 5)]
        spread = [after[own].std((1, 2)).mean() / before[own].std((1, 2)).mean() for own in tasks]
        assert spread[0] == spread[2] == 1
        assert spread[1] < 0.3
        assert spread[3] > 1.5

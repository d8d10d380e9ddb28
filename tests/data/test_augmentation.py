"""Batched augmentation against torchvision's, and the corruptions."""

from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as reference

from data.miniatures import class_folders, save, split_folders
from stabgap.data.images import batches as images
from stabgap.data.images.augment import DRAWS, Pipeline, cut, randaugment, resized_crop_box
from stabgap.data.images.corruptions import corrupt
from stabgap.data.images.decoding import Framing, as_image
from stabgap.data.task_stream import prepare
from stabgap.resolve.runs import resolve_one
from stabgap.spec.schema import DataConfig
from support.inputs import CPU, RAW, loaded, pixels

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
    augmenter, images = (
        pipeline(stored, channels, **stated),
        torch.from_numpy(noise(64, *stored, channels)),
    )
    pad, expected = stated.get("pad", 0), []
    for image, (top, left, height, width, flip) in zip(
        images, augmenter.boxes(draws(64)), strict=True
    ):
        x = reference.pad(image.permute(2, 0, 1).expand(3, -1, -1) / 255, pad)
        assert 0 <= top + pad <= x.shape[1] - height
        assert 0 <= left + pad <= x.shape[2] - width
        x = reference.resized_crop(
            x, top + pad, left + pad, height, width, augmenter.size, antialias=True
        )
        expected.append(reference.normalize(reference.hflip(x) if flip else x, **STATISTICS))
    batch = augmenter.augmented(images, *augmenter.filters(draws(64)))
    torch.testing.assert_close(batch, torch.stack(expected), atol=1e-4, rtol=0)
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(40, 40), (375, 500), (20, 400)])
def test_boxes_follow_random_resized_crops_law(shape):
    torch.manual_seed(0)
    image, choose = torch.empty(1, *shape), transforms.RandomResizedCrop.get_params
    wanted = np.array([choose(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    actual = np.array([resized_crop_box(row, *shape, 0) for row in draws(20_000)])
    for column in range(4):
        assert ks_2samp(actual[:, column], wanted[:, column]).pvalue > 0.001
    assert actual[:, 4].mean() == pytest.approx(0.5, abs=0.02)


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
    wanted = [reference.center_crop(reference.resize(image, resize), 28) for image in photographs]
    actual = pixels(loaded(tmp_path, {"path": ".", "size": 28, "resize": resize}).train)
    assert np.abs(actual - np.stack(wanted)).max() <= 1


def test_the_imagenet_recipe_crops_the_whole_photograph_as_torchvision_does(tmp_path, photographs):
    data = {"path": ".", "size": 28, "resize": 32, "pad": 0, "augment": "resized_crop"}
    (batch,) = loaded(tmp_path, data).train.batches([np.arange(6)], np.random.default_rng(1))
    boxes = [resized_crop_box(row, 64, 96, 0) for row in draws(6)]
    for actual, image, (*box, flip) in zip(batch, photographs, boxes, strict=True):
        wanted = reference.resized_crop(image, *box, [28, 28])
        wanted = reference.pil_to_tensor(reference.hflip(wanted) if flip else wanted)
        assert (actual.round() - wanted).abs().max() <= 1  # torch's filter rounds otherwise


def test_a_large_jpeg_is_cropped_from_a_reduced_decoding_that_looks_the_same(tmp_path, monkeypatch):
    coarse = Image.fromarray(noise(3, 4, 3))
    for name in ("train/a", "train/b", "test/a", "test/b"):
        save(tmp_path / name / "0.jpg", coarse.resize((640, 480), Image.Resampling.BILINEAR))
    data = {"path": ".", "size": 28, "resize": 32, "pad": 0, "augment": "resized_crop"}
    train, sizes = loaded(tmp_path, data).train, []
    monkeypatch.setattr(images, "cut", lambda *given: sizes.append(given[0].size) or cut(*given))
    (reduced,) = train.batches([np.arange(2)], np.random.default_rng(1))
    assert sizes == [(160, 120)] * 2
    for actual, row in zip(reduced, draws(2), strict=True):
        *box, flip = resized_crop_box(row, 120, 160, 0)
        with Image.open(tmp_path / "train/a/0.jpg") as whole:
            wanted = reference.resized_crop(whole, *(4 * side for side in box), [28, 28])
        wanted = reference.pil_to_tensor(reference.hflip(wanted) if flip else wanted)
        assert (actual - wanted).abs().mean() < 2


@pytest.mark.parametrize("box", [(-3, -2, 9, 8, 1), (4, 5, 9, 8, 0), (-4, 2, 3, 5, 0)], ids=str)
def test_a_box_past_the_edge_is_black_there_in_an_array_as_in_an_image(box):
    stored = noise(8, 10, 3)
    one, other = (cut(source, box, (6, 6), "bilinear") for source in (stored, as_image(stored)))
    assert np.array_equal(one, other)


@pytest.mark.parametrize("stored_channels", [1, 3])
def test_normalising_by_rows_gives_the_bits_of_normalising_by_pixels(stored_channels):
    whole = torch.from_numpy(noise(5, 37, 37, stored_channels))
    mean, std = (torch.tensor(STATISTICS[name]) for name in ("mean", "std"))
    for x in (whole, whole * 0.9973):
        expected = torch.addcmul(-mean / std, x.float(), 1 / (255 * std)).permute(0, 3, 1, 2)
        actual = pipeline((37, 37), stored_channels).normalised(x)
        assert torch.equal(actual, expected)
        assert actual.stride() == expected.stride()


def test_mean_0_and_std_1_leave_pixels_in_0_to_1(tmp_path):
    np.savez(tmp_path / "set.npz", x=noise(20, 8, 8, 3), y=np.arange(20) % 2)
    train = loaded(tmp_path, {"path": "set.npz", "mean": [0], "std": [1]}).train
    raw = torch.from_numpy(pixels(loaded(tmp_path, {"path": "set.npz"}).train))
    torch.testing.assert_close(next(train.in_order(np.arange(16))), raw.permute(0, 3, 1, 2) / 255)


def bicubic(image, resize, size):
    scaled = reference.resize(image, resize or size, transforms.InterpolationMode.BICUBIC)
    return np.atleast_3d(reference.center_crop(scaled, size))


def raw_bicubic(stored, channels, **stated):
    config = DataConfig(name="x", interpolation="bicubic", **RAW, **stated)
    return Pipeline(config, stored, channels, CPU)


def differences(batch, expected):
    return np.abs(batch.permute(0, 2, 3, 1).round().numpy() - np.stack(expected))


@pytest.mark.parametrize(
    ("stored", "channels", "resize", "size"),
    [
        ((32, 32), 3, 256, 224),
        ((32, 32), 3, None, 224),
        ((28, 28), 1, 45, 38),
        ((70, 51), 3, 23, 20),
        ((40, 40), 3, (40, 33), 30),
        ((35, 35), 3, 35, 32),
    ],
    ids=str,
)
def test_bicubic_arrays_are_torchvisions_resize_and_centre_crop(stored, channels, resize, size):
    images = noise(8, *stored, channels)
    batch = raw_bicubic(stored, channels, resize=resize, size=size).plain(torch.from_numpy(images))
    off = differences(batch, [bicubic(as_image(image), resize, size) for image in images])
    assert off.max() <= 1
    assert off.mean() < 1e-4


@pytest.mark.parametrize("resize", [32, 31, 29, [32, 30]], ids=str)
def test_bicubic_files_are_torchvisions_resize_and_centre_crop_exactly(tmp_path, resize):
    shapes = [(32, 32), (64, 97), (50, 33), (20, 23), (41, 40), (37, 300)]
    images = [Image.fromarray(noise(*shape, 3)) for shape in shapes]
    for split, (n, image) in product(("train", "test"), enumerate(images)):
        save(tmp_path / split / "ab"[n // 3] / f"{n}.png", image)
    data = {"path": ".", "size": 28, "resize": resize, "interpolation": "bicubic"}
    expected = np.stack([bicubic(image, resize, 28) for image in images])
    assert np.array_equal(pixels(loaded(tmp_path, data).test), expected)


def test_a_sliver_is_framed_without_scaling_the_whole_of_it():
    sliver = Image.new("RGB", (3_000_000, 1))
    sliver.paste("white", (1_499_990, 0, 1_500_010, 1))
    assert Framing(256, 224, bicubic=True)(sliver).min() == 255


def test_bicubic_training_crops_are_torchvisions_for_the_same_boxes():
    augmenter = raw_bicubic((32, 32), 3, augment="resized_crop", pad=4, size=24)
    images, expected = noise(64, 32, 32, 3), []
    for image, (*box, flip) in zip(images, augmenter.boxes(draws(64)).tolist(), strict=True):
        cubic = transforms.InterpolationMode.BICUBIC
        # The width first: from version to version, Pillow differs on which side that is.
        x = reference.resized_crop(as_image(image), *box, [box[2], 24], cubic)
        x = reference.resize(x, [24, 24], cubic)
        expected.append(reference.hflip(x) if flip else x)
    off = differences(
        augmenter.augmented(torch.from_numpy(images), *augmenter.filters(draws(64))), expected
    )
    assert off.max() <= 2
    assert off.mean() < 0.005


@pytest.mark.parametrize("channels", [1, 3])
def test_randaugment_is_torchvisions_for_the_same_choices(monkeypatch, channels):
    image, rand_augment = noise(40, 56, channels) // 2 + 70, transforms.RandAugment()
    for first, negative in product(range(14), (0, 1)):
        chosen = [first, (first + 5) % 14]
        operations = iter(chosen)
        monkeypatch.setattr(
            torch,
            "randint",
            lambda n, _, queue=operations, sign=negative: torch.tensor(
                [next(queue) if n > 2 else sign]
            ),
        )
        uniform = np.array(
            [[(number + 0.5) / 14, 0.25 + negative / 2] for number in chosen]
        ).ravel()
        assert np.array_equal(
            randaugment(image, uniform), np.atleast_3d(rand_augment(as_image(image)))
        )


@pytest.mark.parametrize("augment", ["none", "crop_flip", "resized_crop"])
def test_randaugment_changes_training_images_alone_and_no_global_randomness(tmp_path, augment):
    np.savez(tmp_path / "set.npz", x=noise(50, 16, 16), y=np.arange(50) % 2)
    data = {"path": "set.npz", "augment": augment, "size": 12, "resize": 14}
    without, with_it = (loaded(tmp_path, data | {"randaugment": on}).train for on in (False, True))
    state = torch.get_rng_state()
    a, b = (
        next(train.batches([np.arange(40)], np.random.default_rng(0)))
        for train in (without, with_it)
    )
    assert a.shape == b.shape == (40, 1, 12, 12)
    assert ((a - b).abs().amax((1, 2, 3)) > 2).sum() > 30
    assert np.array_equal(pixels(without), pixels(with_it))
    assert torch.equal(torch.get_rng_state(), state)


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
        tasks = [getattr(clean, split).of_classes(clean.layout.classes_of(t)) for t in range(1, 5)]
        spread = [
            after[task].std((1, 2)).mean() / before[task].std((1, 2)).mean() for task in tasks
        ]
        assert spread[0] == spread[2] == 1
        assert spread[1] < 0.3
        assert spread[3] > 1.5


def test_a_plain_crop_never_flips():
    boxes = [
        pipeline((8, 8), augment=kind, pad=2).boxes(draws(50)) for kind in ("crop", "crop_flip")
    ]
    assert (boxes[0][:, :4] == boxes[1][:, :4]).all()
    assert boxes[1][:, 4].any() and not boxes[0][:, 4].any()


@pytest.mark.parametrize("augment", ["none", "resized_crop"])
def test_brightness_matches_torchvision_on_the_device_and_on_the_host(augment):
    bright, plain = (pipeline((8, 8), augment=augment, brightness=b) for b in (0.5, 0))
    uniform, stack = np.random.default_rng(0).random((20, bright.draws)), noise(20, 8, 8, 3)
    factors = 0.5 + uniform[:, -1]
    mean, std = (torch.tensor(STATISTICS[key]).view(3, 1, 1) for key in ("mean", "std"))
    found, cropped = (
        each.augmented(torch.from_numpy(stack), *each.filters(uniform)) * std + mean
        for each in (bright, plain)
    )
    expected = torch.stack(list(map(reference.adjust_brightness, cropped, factors)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for image, row, factor in zip(stack, uniform, factors, strict=True):
        pillows = np.asarray(reference.adjust_brightness(as_image(image), factor))
        assert np.abs(bright.recoloured(image, row).astype(int) - pillows).max() <= 1


def test_a_border_is_black_and_surrounds_the_whole_image():
    bordered, stack = pipeline((8, 6), border=2), torch.from_numpy(noise(3, 8, 6, 3))
    expected = reference.normalize(reference.pad(stack.permute(0, 3, 1, 2) / 255, 2), **STATISTICS)
    torch.testing.assert_close(bordered.plain(stack), expected)
    assert bordered.describe()["size"] == (12, 10)


@pytest.mark.parametrize("loading", ["hold", "stream"])
def test_mnist_has_one_channel_from_image_files_too(loading, tmp_path):
    split_folders(tmp_path, list("0123456789"), 1, 1, size=(28, 28), noise=40)
    data = {"name": "mnist", "path": str(tmp_path), "loading": loading, "mean": [0], "std": [1]}
    grey, colour = (
        next(prepare(resolve_one({"data": data | more}), tmp_path, CPU).test.in_order(np.arange(9)))
        for more in ({}, {"grey": False})
    )
    assert grey.shape == (9, 1, 28, 28)
    torch.testing.assert_close(grey, reference.rgb_to_grayscale(colour), atol=3e-3, rtol=0)

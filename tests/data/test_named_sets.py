"""Each named data set, on a miniature copy in its published layout."""

import pickle
import shutil

import numpy as np
import pytest

from data import miniatures
from data.miniatures import tints_of
from stabgap.data.sets.imagenet import CMC_CLASSES
from stabgap.data.sets.small import FashionMnist
from support.inputs import QUICK, failure, last, loaded, names, pixels, resolved, trained

NATURAL = {"class_order": "natural"}


def offline(name, **more):
    return {"name": name, "path": ".", "download": False} | more


def assert_labelled(data, counts):
    for images, count in zip((data.train, data.test), counts, strict=True):
        assert len(images.labels) == count
        assert tints_of(pixels(images)) == (images.labels % len(miniatures.TINTS)).tolist()


def test_digits_need_no_files(tmp_path):
    data = loaded(tmp_path, {"name": "digits"})
    both = np.concatenate([pixels(data.train), pixels(data.test)])
    assert (both.shape, both.min(), both.max()) == ((1797, 8, 8, 1), 0, 255)
    assert data.class_names == list("0123456789")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("name", "folder", "second"),
    [
        ("mnist", ".", "1"),
        ("mnist", "MNIST/raw", "1"),
        ("fashion_mnist", "FashionMNIST/raw", "Trouser"),
    ],
)
def test_idx_files(tmp_path, name, folder, second, packed):
    miniatures.mnist(tmp_path / folder, packed)
    data = loaded(tmp_path, offline(name))
    assert data.class_names[1] == second
    for images, count in ((data.train, 30), (data.test, 20)):
        read = pixels(images)
        assert read.shape == (count, 28, 28, 1)
        assert np.array_equal(read[:, 5, 0, 0], 20 * images.labels)
        assert (read[:, 0, 5] == 255).all()


def test_fashion_mnist_falls_back_on_debians_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(FashionMnist, "debian_folder", miniatures.mnist(tmp_path / "share"))
    assert len(loaded(tmp_path, {"name": "fashion_mnist"}).train.labels) == 30
    assert "put train-images" in failure(tmp_path, offline("fashion_mnist", path="mine"))


def test_a_cut_idx_file_is_named(tmp_path):
    file = miniatures.mnist(tmp_path) / "train-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:60])
    assert f"cannot read {file}" in failure(tmp_path, offline("mnist"))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("classes", "counts"), [(10, (50, 10)), (100, (100, 100))])
def test_cifar_archives(tmp_path, classes, counts, inside):
    folder = miniatures.cifar(tmp_path, classes)
    data = loaded(folder if inside else tmp_path, offline(f"cifar{classes}"), scenario=NATURAL)
    assert_labelled(data, counts)
    assert data.class_names[3] == "kind3"
    assert (pixels(data.test)[:, 0, 5] == 255).all()


def test_cifar100_defaults_to_the_icarl_order(tmp_path):
    miniatures.cifar(tmp_path / "cifar100", 100)
    data = loaded(tmp_path, {"name": "cifar100"})
    assert data.class_names[:3] == ["kind68", "kind56", "kind78"]


def test_a_cifar_pickle_can_run_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (miniatures.cifar(tmp_path, 10) / "test_batch").write_bytes(pickle.dumps(Marker()))
    assert "it holds code" in failure(tmp_path, offline("cifar10"))
    assert not (tmp_path / "ran").exists()


def test_tiny_imagenet_is_scored_on_its_flat_val_folder(tmp_path):
    root = miniatures.tiny_imagenet(tmp_path)
    for path in (tmp_path, root):
        data = loaded(path, offline("tiny_imagenet"))
        assert_labelled(data, (12, 8))
        assert (data.class_names, data.test.pipeline.size) == (miniatures.wnids(4), (64, 64))


def test_tiny_imagenet_with_val_sorted_into_class_folders(tmp_path):
    val = miniatures.tiny_imagenet(tmp_path) / "val"
    for line in (val / "val_annotations.txt").read_text().splitlines():
        name, wnid, *_ = line.split("\t")
        (val / wnid).mkdir(exist_ok=True)
        (val / "images" / name).rename(val / wnid / name)
    (val / "images").rmdir()
    assert_labelled(loaded(tmp_path, offline("tiny_imagenet")), (12, 8))


def test_imagenet_is_scored_on_val_and_not_its_unlabelled_test_folder(tmp_path):
    miniatures.imagenet(tmp_path, miniatures.wnids(10))
    miniatures.save(tmp_path / "test/ILSVRC2012_test_1.JPEG", miniatures.tinted(63))
    data = loaded(tmp_path, offline("imagenet"), scenario=NATURAL)
    assert_labelled(data, (20, 10))
    assert pixels(data.test).shape == (10, 224, 224, 3)


def test_imagenets_raw_flat_val_folder_is_refused(tmp_path):
    miniatures.class_folders(tmp_path / "train", miniatures.wnids(10), suffix="JPEG")
    miniatures.save(tmp_path / "val/ILSVRC2012_val_1.JPEG", miniatures.tinted(0))
    assert "move each into a folder named after its class" in failure(tmp_path, offline("imagenet"))


def test_imagenet100_has_the_papers_classes_in_its_order(tmp_path):
    listed = CMC_CLASSES.read_text().split()
    assert (len(set(listed)), listed[0], listed[-1]) == (100, "n02869837", "n02090622")
    miniatures.imagenet(tmp_path, [*listed, "n00000001"], train=1, size=(8, 8))
    data = loaded(tmp_path, offline("imagenet100", size=8))
    assert data.class_names == listed
    assert_labelled(data, (100, 100))
    shutil.rmtree(tmp_path / "train" / listed[7])
    assert f"lacks the classes {listed[7]}" in failure(tmp_path, offline("imagenet100"))


def test_imagenet100s_other_subsets_are_drawn_from_all_of_imagenet(tmp_path):
    every, image = (
        miniatures.wnids(1000),
        miniatures.save(tmp_path / "x.JPEG", miniatures.tinted(0)),
    )
    for folder in (tmp_path / split / wnid for split in ("train", "val") for wnid in every):
        folder.mkdir(parents=True)
        (folder / image.name).hardlink_to(image)
    podnet, icarl, lucir = (
        loaded(tmp_path, offline("imagenet100", subset=subset, size=8)).class_names
        for subset in ("podnet", "icarl", "lucir")
    )
    assert (sorted(podnet), podnet[:3]) == (every[:100], [every[n] for n in (68, 56, 78)])
    assert (len(icarl), icarl[:4]) == (100, [every[n] for n in (54, 7, 894, 512)])
    # As its authors' scripts do: draw by choice, number in name order, and shuffle the numbers.
    folders, order = sorted(np.random.RandomState(1993).choice(every, 100, False)), np.arange(100)
    np.random.RandomState(1993).shuffle(order)
    assert lucir == [folders[n] for n in order] != icarl and set(lucir) == set(icarl)
    shutil.rmtree(tmp_path / "train" / every[0])
    assert "has 999" in failure(tmp_path, offline("imagenet100", subset="lucir"))


FINE_GRAINED = {
    "cub200": (miniatures.cub, [f"00{n + 1}.Bird_{n}" for n in range(4)], (12, 4)),
    "aircraft": (miniatures.aircraft, miniatures.AIRCRAFT, (8, 4)),
}


@pytest.mark.parametrize("loading", ["hold", "stream"])
@pytest.mark.parametrize("name", FINE_GRAINED)
def test_fine_grained_sets_are_cropped_to_their_boxes_on_request(tmp_path, name, loading):
    make, classes, counts = FINE_GRAINED[name]
    make(tmp_path)
    stated = offline(name, size=32, resize=[32, 32], loading=loading)
    cropped = loaded(tmp_path, stated | {"crop_to_box": True}, scenario=NATURAL)
    assert cropped.class_names == classes
    assert_labelled(cropped, counts)
    assert np.ptp(pixels(cropped.test), axis=(1, 2)).max() < 60, "a white row or column was kept"
    whole = loaded(tmp_path, stated, scenario=NATURAL)
    assert names(whole, whole.test) == classes
    assert pixels(whole.test)[:, 0].min() > 245


def test_lists_that_disagree_are_named(tmp_path):
    miniatures.write_lines(miniatures.cub(tmp_path) / "image_class_labels.txt", ["1 1"])
    assert "disagree at '2'" in failure(tmp_path, offline("cub200"))


def test_class_folders_have_no_boxes(tmp_path):
    miniatures.split_folders(tmp_path)
    assert "have no boxes" in failure(tmp_path, offline("cub200", crop_to_box=True))


MINIATURES = {
    "mnist": miniatures.mnist,
    "fashion_mnist": miniatures.mnist,
    "cifar10": lambda path: miniatures.cifar(path, 10),
    "cifar100": lambda path: miniatures.cifar(path, 100),
    "tiny_imagenet": miniatures.tiny_imagenet,
    "imagenet": lambda path: miniatures.imagenet(path, miniatures.wnids(4)),
    "imagenet100": lambda path: miniatures.imagenet(path, CMC_CLASSES.read_text().split(), 1),
    "cub200": miniatures.cub,
    "aircraft": miniatures.aircraft,
}


@pytest.mark.parametrize("name", MINIATURES)
def test_each_set_trains_from_a_folder_of_its_name(tmp_path, name):
    MINIATURES[name](tmp_path / name)
    data = {"name": name, "download": False, "size": 28}
    final = last(trained(QUICK | {"data": data, "scenario": {"classes": 4}}, tmp_path))
    assert (final["task"], final["task_end"]) == (2, True)


IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.mark.parametrize(
    ("name", "crop", "statistics"),
    [
        ("fashion_mnist", ("none", 0, None, None), ([0.2860], [0.3530])),
        (
            "cifar100",
            ("crop_flip", 4, None, None),
            ([0.5071, 0.4866, 0.4409], [0.2009, 0.1984, 0.2023]),
        ),
        ("imagenet", ("resized_crop", 0, 256, 224), IMAGENET),
        ("imagenet100", ("resized_crop", 0, 256, 224), IMAGENET),
        ("cub200", ("resized_crop", 0, (256, 256), 224), IMAGENET),
        ("aircraft", ("resized_crop", 0, (256, 256), 224), IMAGENET),
    ],
)
def test_preprocessing_defaults_to_the_papers(name, crop, statistics):
    data = resolved({"data": name}).data
    assert (data.augment, data.pad, data.resize, data.size) == crop
    assert (data.mean, data.std) == statistics


def test_cars_numbers_its_classes_in_name_order_and_can_crop_to_the_box(tmp_path):
    miniatures.cars(tmp_path / "cars")
    data = {"name": "cars", "size": 16, "crop_to_box": True}
    found = loaded(tmp_path, data, scenario={"class_order": "natural"})
    assert found.class_names == ["Audi A5", "Ram C/V", "Volvo C30"]
    for images in (found.train, found.test):
        assert names(found, images) == ["Volvo C30", "Audi A5", "Ram C/V"] * 2
        assert miniatures.tints_of(pixels(images)) == [0, 1, 2] * 2


def test_domainnet_takes_its_order_from_the_lists_and_its_domains_as_tasks(tmp_path):
    miniatures.domainnet(tmp_path / "domainnet")
    scenario = {"name": "domain", "domains": "all"}
    found = loaded(tmp_path, {"name": "domainnet", "size": 16}, scenario=scenario)
    assert (found.class_names, found.layout.sizes) == (["zebra", "The_Mona_Lisa", "axe"], [3, 0])
    assert miniatures.tints_of(pixels(found.test)) == found.test.labels.tolist()
    assert [len(found.test_of(task)) for task in (1, 2)] == [3, 3]
    assert "lacks the folders or lists of quickdraw, painting" in found.notes[0]


@pytest.mark.parametrize("name", ["imagenet_r", "imagenet_a"])
def test_a_set_without_an_official_split_says_so(tmp_path, name):
    home = tmp_path / name / name.replace("_", "-")
    miniatures.class_folders(home, miniatures.wnids(3), 5, "jpg", noise=9)
    (home / "README.txt").touch()
    found = loaded(tmp_path, {"name": name, "size": 16})
    assert (len(found.train.labels), len(found.test.labels)) == (12, 3)
    assert f"{name} has no official split" in found.notes[0]

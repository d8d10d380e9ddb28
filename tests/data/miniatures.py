"""Tiny copies of data sets, in their published layouts.

Every image is tinted by its class, so a test can tell from the pixels whether a label is right.
"""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image
from scipy.io import savemat

TINTS = [(30 + 60 * (n % 4), 30 + 60 * (n // 4 % 4), 30 + 60 * (n // 16 % 4)) for n in range(64)]


def tinted(number, size=(32, 32), noise=0, seed=0):
    """Height × width × 3 pixels of class `number`."""
    grain = np.random.default_rng([number, seed]).integers(-noise, noise + 1, (*size, 3))
    return (np.array(TINTS[number % len(TINTS)]) + grain).clip(0, 255).astype(np.uint8)


def tints_of(pixels):
    """The class that each image's mean colour stands for."""
    means = pixels.mean((1, 2))
    return np.abs(means[:, None] - np.array(TINTS)).sum(2).argmin(1).tolist()


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def class_folders(folder, classes=("a", "b"), count=3, suffix="png", size=(16, 16), noise=0):
    for number, name in enumerate(classes):
        for n in range(count):
            seed = n + 1000 * len(folder.name)  # train and test differ
            save(folder / name / f"{n}.{suffix}", tinted(number, size, noise, seed))
    return folder


def split_folders(root, classes=("a", "b"), train=3, test=2, test_name="test", **options):
    class_folders(root / "train", classes, train, **options)
    class_folders(root / test_name, classes, test, **options)
    return root


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def mnist(folder, packed=True):
    """Grey level 20 × the label, with one white pixel in row 0 and column 5."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 30), ("t10k", 20)):
        labels = (np.arange(count) * 3 % 10).astype(np.uint8)
        images = np.tile(20 * labels[:, None, None], (1, 28, 28))
        images[:, 0, 5] = 255
        contents = {
            f"{split}-images-idx3-ubyte": struct.pack(">4i", 2051, count, 28, 28)
            + images.tobytes(),
            f"{split}-labels-idx1-ubyte": struct.pack(">2i", 2049, count) + labels.tobytes(),
        }
        for name, raw in contents.items():
            (folder / (name + ".gz" * packed)).write_bytes(gzip.compress(raw) if packed else raw)
    return folder


def cifar(parent, classes):
    """Each image has one white pixel, in row 0 and column 5."""
    ten = classes == 10
    folder = parent / ("cifar-10-batches-py" if ten else "cifar-100-python")
    folder.mkdir(parents=True)
    batches = (
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if ten else ["train", "test"]
    )
    names = [f"kind{n}" for n in range(classes)]
    labels = list(range(classes))[::-1]
    images = np.stack([tinted(label) for label in labels])
    images[:, 0, 5] = 255
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(classes, 3072)}
    batch |= {"labels": labels} if ten else {"fine_labels": labels, "coarse_labels": [0] * classes}
    contents = dict.fromkeys(batches, batch)
    contents["batches.meta" if ten else "meta"] = {f"{'' if ten else 'fine_'}label_names": names}
    for name, content in contents.items():
        # The published pickles name NumPy's module as it was then.
        raw = pickle.dumps(content, protocol=2).replace(b"numpy._core", b"numpy.core")
        (folder / name).write_bytes(raw)
    return folder


def wnids(count):
    return [f"n{1000 + n:08d}" for n in range(count)]


def imagenet(root, classes, train=2, val=1, size=(40, 52), noise=0):
    return split_folders(root, classes, train, val, "val", suffix="JPEG", size=size, noise=noise)


def tiny_imagenet(parent, classes=4):
    root, names = parent / "tiny-imagenet-200", wnids(classes)
    write_lines(root / "wnids.txt", names[::-1])
    rows = []
    for number, wnid in enumerate(names):
        write_lines(root / "train" / wnid / f"{wnid}_boxes.txt", [f"{wnid}_0.JPEG\t0\t0\t63\t63"])
        for n in range(3):
            save(root / "train" / wnid / "images" / f"{wnid}_{n}.JPEG", tinted(number, (64, 64)))
    for n in range(2 * classes):
        number = (3 * n + 1) % classes
        save(root / "val" / "images" / f"val_{n}.JPEG", tinted(number, (64, 64)))
        save(root / "test" / "images" / f"test_{n}.JPEG", tinted(63, (64, 64)))
        rows.append(f"val_{n}.JPEG\t{names[number]}\t0\t32\t44\t62")
    write_lines(root / "val" / "val_annotations.txt", rows)
    return root


def _boxed(number):
    """A white 64 × 80 image whose rows 16 to 47 and columns 32 to 63 have the class's tint."""
    image = np.full((64, 80, 3), 255, np.uint8)
    image[16:48, 32:64] = tinted(number)
    return image


def cub(parent, classes=4):
    root, lists = parent / "CUB_200_2011", [[], [], [], []]
    for key in range(1, 4 * classes + 1):
        number, n = divmod(key - 1, 4)
        file = f"{number + 1:03d}.Bird_{number}/bird_{key}.jpg"
        save(root / "images" / file, _boxed(number), quality=98)
        values = (file, number + 1, int(n > 0), "32.0 16.0 32.0 32.0")
        for rows, value in zip(lists, values, strict=True):
            rows.append(f"{key} {value}")
    files = ("images", "image_class_labels", "train_test_split", "bounding_boxes")
    for name, rows in zip(files, lists, strict=True):
        write_lines(root / f"{name}.txt", rows if name == "images" else rows[::-1])
    return root


AIRCRAFT = ["Tornado", "707-320", "Cessna 172", "F/A-18"]


def aircraft(parent, variants=AIRCRAFT):
    root, boxes = parent / "fgvc-aircraft-2013b" / "data", []
    rows = {"train": [], "val": [], "test": []}
    for number, variant in enumerate(variants):
        for n, split in enumerate(rows):
            key = f"{number:05d}{n:02d}"
            save(root / "images" / f"{key}.jpg", _boxed(number), quality=98)
            rows[split].append(f"{key} {variant}")
            boxes.append(f"{key} 33 17 64 48")
    for split, lines in (rows | {"trainval": rows["train"] + rows["val"]}).items():
        write_lines(root / f"images_variant_{split}.txt", lines)
    write_lines(root / "variants.txt", variants)
    write_lines(root / "images_box.txt", boxes)
    return root.parent


def cars(root, models=("Volvo C30", "Audi A5", "Ram C/V")):
    """The layout with a devkit. Its labels count from 1, in an order that is not the names'."""
    fields = ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname"]
    lists = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array([models], object)})
    for split, file in lists.items():
        rows = [
            (33, 17, 64, 48, n % len(models) + 1, f"{n:05d}.jpg") for n in range(2 * len(models))
        ]
        for *_, label, name in rows:
            save(root / f"cars_{split}" / name, _boxed(label - 1), quality=98)
        savemat(root / file, {"annotations": np.array([rows], [(name, object) for name in fields])})
    return root


def domainnet(root, domains=("real", "sketch"), classes=("zebra", "The_Mona_Lisa", "axe")):
    for seed, domain in enumerate(domains):
        for split, numbers in (("train", (0, 1)), ("test", (2,))):
            rows = []
            for label, name in enumerate(classes):
                for n in numbers:
                    file = f"{domain}/{name}/{n}.png"
                    save(root / file, tinted(label, noise=9, seed=3 * seed + n))
                    rows.append(f"{file} {label}")
            write_lines(root / f"{domain}_{split}.txt", rows)
    return root

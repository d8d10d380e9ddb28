"""Files of 12 bits, whether or not their header says so."""

import struct

import numpy as np
import pytest

import stabgap
from data.miniatures import save
from data.test_overlap import stream
from support.inputs import QUICK, pixels

pytestmark = pytest.mark.usefixtures("cache")
SET = {"path": "set", "size": 8}


def values(seed):
    return np.random.default_rng(seed).integers(4096, size=(8, 8), dtype=np.uint16)


def twelve_bit_tiff(path, grey):
    """Pillow reads these, but cannot write them."""
    strip = int("".join(f"{value:012b}" for value in grey.ravel()), 2).to_bytes(96)
    tags = {256: 8, 257: 8, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 8, 279: len(strip)}
    directory = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(strip))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + strip + struct.pack("<H", len(tags)) + directory + bytes(4))


def write_set(root, write):
    for seed in range(8):
        role = "train" if seed < 4 else "test"
        write(root / "set" / role / "ab"[seed % 4 // 2] / f"{seed}.tif", values(seed))


@pytest.mark.parametrize(
    ("data", "white"), [({}, 4095), ({"pixel_max": 8190}, 8190), ({"legacy_reading": True}, 65535)]
)
def test_a_tiff_is_scaled_by_the_depth_in_its_header(tmp_path, data, white):
    write_set(tmp_path, twelve_bit_tiff)
    expected = np.stack([values(seed) for seed in range(4)]) / white * 255
    assert np.abs(pixels(stream(tmp_path, **data).train)[..., 0] - expected).max() < 0.51


def test_an_exported_model_reads_it_as_its_run_did(tmp_path):
    write_set(tmp_path, twelve_bit_tiff)
    list(stabgap.train(QUICK | {"data": SET}, data_root=tmp_path, artifacts=tmp_path / "run"))
    model = stabgap.load(next((tmp_path / "run").rglob("weights-task1*")))
    as_array = np.rint(values(0) / 4095 * 255).astype(np.uint8)
    assert np.array_equal(model.features(tmp_path / "set/train/a/0.tif"), model.features(as_array))


def test_twelve_bits_in_files_that_say_sixteen_are_refused_with_the_way_on(tmp_path):
    write_set(tmp_path, save)
    with pytest.raises(stabgap.DataError, match=r"of 65535; set data\.pixel_max"):
        stream(tmp_path)
    assert pixels(stream(tmp_path, pixel_max=4095).train).max() > 250
    assert pixels(stream(tmp_path, legacy_reading=True).train).max() == 16

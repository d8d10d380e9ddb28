"""Seconds to index a set as class folders, as a list and as Parquet, at two sizes."""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import stabgap.data.sets  # noqa: F401  (registers the readers)
from stabgap import registry
from workload import hardware

CLASSES = 100


def write(root, count):
    Image.new("RGB", (32, 32)).save(encoded := io.BytesIO(), "PNG")
    labels = [n % CLASSES for n in range(count)]
    files = [f"images/{label}/{n}.png" for n, label in enumerate(labels)]
    for label in range(CLASSES):
        (root / "images" / str(label)).mkdir(parents=True)
    for file in files:
        (root / file).write_bytes(encoded.getvalue())
    rows = (f"{file},{label}\n" for file, label in zip(files, labels, strict=True))
    (root / "list.csv").write_text("file,label\n" + "".join(rows))
    table = pa.table({"image": [encoded.getvalue()] * count, "label": labels})
    pq.write_table(table, root / "set.parquet")
    return {"image_folder": "images", "image_list": "list.csv", "parquet": "set.parquet"}


def seconds(name, path):
    """CPU time, the least of three. The first reading also unpacks Parquet, and is left out."""
    dataset, times = registry.find("dataset", name).component, []
    for _ in range(4):
        started = time.process_time()
        dataset(dataset.Config(name=name)).load(path)
        times.append(time.process_time() - started)
    return min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="and ten times as many")
    small, found = parser.parse_args().rows, {}
    for count in (small, 10 * small):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STABGAP_CACHE"] = str(Path(folder, "cache"))
            for name, path in write(Path(folder), count).items():
                found.setdefault(name, []).append(seconds(name, Path(folder, path)))
    print(hardware())
    for name, (few, many) in found.items():
        print(f"{name}: {few:.3f} s, and {many:.3f} s for ten times the rows; {many / few:.1f}×")


if __name__ == "__main__":
    main()

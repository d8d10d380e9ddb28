"""Seconds to index a set as class folders, as a list and as Parquet, at two sizes."""

import argparse
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import stabgap.data.sets  # noqa: F401  (registers the readers)
from stabgap import registry
from workload import hardware

CLASSES, ROUNDS = 100, 5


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


def seconds(name, path, readings):
    """CPU time for one reading."""
    dataset, started = registry.find("dataset", name).component, time.process_time()
    for _ in range(readings):
        dataset(dataset.Config(name=name)).load(path)
    return (time.process_time() - started) / readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="and ten times as many")
    rows = parser.parse_args().rows
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STABGAP_CACHE"] = str(Path(folder, "cache"))
        small, large = Path(folder, "small"), Path(folder, "large")
        write(small, rows)
        for name, path in write(large, 10 * rows).items():
            # Ten small readings, since a single one often escapes Python's garbage collector.
            _, *rounds = [  # the first also unpacks Parquet
                (seconds(name, small / path, 10), seconds(name, large / path, 1))
                for _ in range(ROUNDS + 1)
            ]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {few:.3f} s, and {many:.3f} s for ten times as many; {many / few:.1f}×")


if __name__ == "__main__":
    main()

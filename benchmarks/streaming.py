"""How the streaming path grows with ten times the images, and the time to index many files."""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from workload import hardware

CLASSES, BATCH, PHOTOGRAPH = 10, 64, (320, 240)


def write_photographs(root, count):
    rng, jpegs = np.random.default_rng(0), []
    for _ in range(20):
        coarse = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8))
        coarse.resize(PHOTOGRAPH, Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    for split, images in (("train", count), ("test", CLASSES)):
        for n in range(images):
            folder = root / split / f"class{n % CLASSES}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{n:08d}.jpg").write_bytes(jpegs[n % len(jpegs)])


def clocked(work):
    """The result, then seconds on the wall and of CPU time, which a busy machine distorts less."""
    wall, cpu = time.perf_counter(), time.process_time()
    return work(), (time.perf_counter() - wall, time.process_time() - cpu)


def stream(root):
    """Check the files, then stream one augmented epoch at 224 px. Runs in a process of its own."""
    import torch

    from stabgap.data.task_stream import prepare
    from stabgap.resolve.runs import resolve_one

    # Its files repeat a few photographs.
    config = {"path": str(root), "size": 224, "loading": "stream", "keep_overlap": True}
    spec = resolve_one({"data": config})
    data, check = clocked(lambda: prepare(spec, root, torch.device("cpu")))
    rng, train = np.random.default_rng(0), data.train
    order = rng.permutation(len(train.labels))
    plan = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
    images, epoch = clocked(lambda: sum(len(batch) for batch in train.batches(plan, rng)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    files = train._split
    index = sum(map(sys.getsizeof, [files.images, *files.images]))
    index += files.labels.nbytes + train.labels.nbytes + order.nbytes
    return {"images": images, "check": check, "epoch": epoch, "peak": peak, "index": index}


def growth(count):
    found = []
    for images in (count, 10 * count):
        with tempfile.TemporaryDirectory() as folder:
            write_photographs(root := Path(folder, "photographs"), images)
            environment = os.environ | {"STABGAP_CACHE": f"{folder}/cache"}
            command = [sys.executable, __file__, "--stream", root]
            found.append(measured := json.loads(subprocess.check_output(command, env=environment)))
        print(
            f"{measured['images']:>9,} images: first check {seconds(measured['check'])}, "
            f"epoch {seconds(measured['epoch'])}, peak {measured['peak'] / 1e6:.1f} MB, "
            f"index {measured['index'] / 1e6:.1f} MB",
            flush=True,
        )
    small, large = found
    wall, cpu = (large["epoch"][n] / small["epoch"][n] for n in (0, 1))
    peak, index = ((large[key] - small[key]) / 1e6 for key in ("peak", "index"))
    held = 9 * count * 256 * 256 * 3 / 1e6
    print(f"Ten times the images: epoch {wall:.1f}× ({cpu:.1f}× CPU), peak {peak:+.1f} MB.")
    print(f"The index grew {index:.1f} MB; holding the images would add {held:,.0f} MB.")


def indexing(count):
    """List and stat the files, as every run does. Empty ones do, since none is opened."""
    from stabgap.data.images.cached import fingerprint
    from stabgap.data.readers.folders import read_folders

    with tempfile.TemporaryDirectory() as root:
        for start in range(0, count, 1000):
            (folder := Path(root, f"n{start:08d}")).mkdir()
            for n in range(start, min(start + 1000, count)):
                os.close(os.open(f"{folder}/{n:08d}.JPEG", os.O_CREAT, 0o644))
        source, listing = clocked(lambda: read_folders(Path(root)))
        _, stating = clocked(lambda: fingerprint(source.train))
    print(
        f"{len(source.train.labels):,} files: listed in {seconds(listing)}, "
        f"compared with the cache in {seconds(stating)}."
    )


def seconds(times):
    return f"{times[0]:.1f} s ({times[1]:.1f} s CPU)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller set; 0 skips")
    parser.add_argument("--files", type=int, default=1_000_000, help="to index; 0 skips")
    parser.add_argument("--stream", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stream:
        print(json.dumps(stream(options.stream)))
        return
    print(hardware(), flush=True)
    if options.images:
        growth(options.images)
    if options.files:
        indexing(options.files)
    print(f"Load average over the last 5 minutes: {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()

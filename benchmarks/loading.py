"""Images a second that one core turns into 224 px batches."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from workload import hardware

CLASSES, BATCH = 4, 64
RECIPE = {"size": 224, "resize": 256, "augment": "resized_crop"}
# A run tells malloc to keep freed memory.
AS_IN_A_RUN = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_MAX_": "0"}
AS_IN_A_RUN |= {"MALLOC_TOP_PAD_": str(1 << 26)}
ROWS = {
    "Repeated evaluation": ("evaluate", "auto"),
    "Training batches": ("train", "auto"),
    "Training batches, pre-scaled": ("train", "prescaled"),
    "Training batches, pre-scaled and compressed": ("train", "compressed"),
}


def write_photographs(root, count, size, quality):
    """Parts of scikit-learn's two photographs: how long a JPEG takes depends on its detail."""
    from sklearn.datasets import load_sample_images

    rng, wholes = np.random.default_rng(0), load_sample_images().images
    for split, images in (("train", count), ("test", CLASSES)):
        for n in range(images):
            top, left = rng.integers(0, (52, 140))
            part = Image.fromarray(wholes[n % 2][top : top + 375, left : left + 500])
            (folder := root / split / f"class{n % CLASSES}").mkdir(parents=True, exist_ok=True)
            part.resize(size).save(folder / f"{n:06d}.jpg", quality=quality)
    return statistics.mean(file.stat().st_size for file in root.rglob("*.jpg"))


def serve(root):
    """Time a pass for each line of input, in CPU seconds."""
    import torch

    from stabgap.data.task_stream import prepare
    from stabgap.resolve.runs import resolve_one

    torch.set_num_threads(1)
    prepared = {}
    for line in sys.stdin:
        work, loading, seed = json.loads(line)
        if loading not in prepared:
            data = {"path": str(root), "loading": loading} | RECIPE
            if loading == "compressed":  # as for a large set
                from stabgap.data.images import cached

                cached.RAW_PIXELS, data["loading"] = 0, "prescaled"
                os.environ["STABGAP_CACHE"] += "-compressed"
            prepared[loading] = prepare(resolve_one({"data": data}), root, torch.device("cpu"))
        # Under this recipe the training split is streamed at any size, as a large test split is.
        images, rng = prepared[loading].train, np.random.default_rng(seed)
        order = rng.permutation(len(images.labels))
        plan = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
        batches = images.batches(plan, rng) if work == "train" else images.in_order(np.sort(order))
        began = time.process_time()
        count = sum(map(len, batches))
        print(count / (time.process_time() - began), flush=True)


def timer(root, cache):
    environment = os.environ | {"STABGAP_CACHE": str(cache), "OMP_NUM_THREADS": "1"} | AS_IN_A_RUN
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__, "--serve", root], env=environment, **pipes)


def rate(process, *request):
    print(json.dumps(request), file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--size", type=int, nargs=2, default=(500, 375), help="width and height")
    parser.add_argument("--quality", type=int, default=96, help="of the JPEG files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "photographs")
        mean = write_photographs(root, options.images, tuple(options.size), options.quality)
        print(f"{hardware()}; {options.images} files of {mean / 1000:.0f} kB", flush=True)
        with timer(root, Path(folder, "cache")) as process:
            for name, (work, loading) in ROWS.items():
                # The first round fills the caches.
                _, *rates = [rate(process, work, loading, n) for n in range(options.rounds + 1)]
                print(f"{name}: {statistics.median(rates):,.0f} images a CPU second", flush=True)
    return None


if __name__ == "__main__":
    main()

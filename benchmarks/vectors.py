"""The time and memory that it takes to load vectors, as their number grows.

Loading is all that precedes training: reading, splitting, looking for copies and standardising.
Each size is loaded in a new process.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

from stabgap.data.task_stream import prepare
from stabgap.resolve.runs import resolve_one
from workload import hardware

WIDTH, CLASSES = 512, 100


def write(folder, form, count):
    x, y = np.random.default_rng(0).random((count, WIDTH), np.float32), np.arange(count) % CLASSES
    file = Path(folder, f"vectors.{form}")
    if form == "npz":
        np.savez(file, x=x, y=y)
    elif form == "parquet":
        lists = pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)
        pq.write_table(pa.table({"embedding": lists, "label": y}), file, use_dictionary=False)
    else:
        columns = {f"f{n}": column for n, column in enumerate(x.T)}
        pyarrow.csv.write_csv(pa.table(columns | {"label": y}), file)
    return file


def load(file):
    """Return the CPU seconds, and by how many bytes the process's peak memory grew."""
    torch.set_num_threads(1)
    peak, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    prepare(resolve_one({"data": {"path": str(file)}}), Path(), torch.device("cpu"))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    return time.process_time() - started, 1024 * grown


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", default=["npz", "parquet"], help="or csv")
    parser.add_argument("--counts", nargs="+", type=int, default=[250_000, 500_000, 1_000_000])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    for form in arguments.forms:
        for count in arguments.counts:
            with tempfile.TemporaryDirectory() as folder:
                seconds, peak = in_new_process(load, in_new_process(write, folder, form, count))
            print(
                f"{form}, {count:,} × {WIDTH}: {seconds:.1f} CPU seconds, {peak / 1e9:.2f} GB, "
                f"{peak / (4 * count * WIDTH):.2f}× the numbers themselves",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""stabgap on a workload. Usage: ours.py WORKLOAD FOLDER CLASSIFIERS DEVICE [METHOD]"""

import sys
import time

from stabgap import train
from workload import WORKLOADS

if __name__ == "__main__":
    name, folder, classifiers, device, *method = sys.argv[1:]
    spec = WORKLOADS[name].spec(folder, classifiers.split(","), *method)
    started = time.perf_counter()
    for _ in train(spec, device=device):
        pass
    print(time.perf_counter() - started)

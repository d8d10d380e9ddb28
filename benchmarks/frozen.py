"""What the cache of frozen features saves, through a service. It downloads ViT-Tiny's weights."""

import argparse
import tempfile
from pathlib import Path

from servers import service_for
from workload import Workload, hardware, seconds

BACKBONE = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
FEW_DIGITS = {"name": "digits", "train_per_class": 2, "test_per_class": 1}
VARIANTS = {
    "simplecil": {"method": "simplecil"},
    "ridge": {"method": {"name": "ranpac", "adapter_width": None, "projection": None}},
    "ranpac": {"method": {"name": "ranpac", "adapter_width": None, "projection": 1000}},
}


def timed_run(service, spec):
    def finish():
        assert service.finish(spec, timeout=3600)["status"] == "succeeded"

    return seconds(finish)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100, help="training images of each class")
    images = parser.parse_args().images
    work = Workload(train_per_class=images, test_per_class=images // 5)
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        work.write(folder)
        base = {
            "data": {"path": str(Path(folder, "images.npz"))},
            "scenario": {"tasks": work.tasks},
            "model": {"backbone": BACKBONE, "pretrained": True},
            "resources": {"cpus": 2},
        }
        one, nine = base | VARIANTS["simplecil"], base | {"variants": VARIANTS, "seeds": [0, 1, 2]}
        times = {}
        for name, spec in (("one run", one), ("nine runs", nine)):
            cache = {"STABGAP_CACHE": str(Path(folder, name))}
            with service_for(environment=cache) as service:
                # Starts the actor and fetches the weights, on other images.
                timed_run(service.start(), one | {"data": FEW_DIGITS})
                times[name] = first = timed_run(service, spec)
                second = timed_run(service, spec | {"scenario.class_order": "shuffled"})
            print(
                f"{name}: {first:.1f} s; a second experiment {second:.1f} s, {second / first:.1%}"
            )
    print(f"nine runs take {times['nine runs'] / times['one run']:.2f}× as long as one")


if __name__ == "__main__":
    main()

"""What a spec's data holds, for `stabgap data check`."""

from pathlib import Path

import torch

from stabgap.data.prepare import prepare
from stabgap.errors import StabgapError
from stabgap.events import Row
from stabgap.resolve.catalog import load_plugins
from stabgap.resolve.runs import check_method, resolve
from stabgap.spec.parse import Document


def inspect_data(document: Document, root: Path) -> list[Row]:
    """An entry for each variant whose data or tasks differ, under the spec's first seed."""
    if failures := load_plugins():
        raise StabgapError("; ".join(failures))
    runs, found = resolve(document), {}
    for run in (run for run in runs if run.spec.seed == runs[0].spec.seed):
        spec = run.spec
        data = prepare(spec, root, torch.device("cpu"), lenient=True)
        check_method(spec, data.sizes)
        tasks = [
            {
                "task": number,
                "classes": [data.class_names[label] for label in classes],
                "train": len(data.train.of_classes(classes)),
                "evaluated": len(data.test.of_classes(classes)),
            }
            for number, classes in enumerate(map(data.classes_of, range(1, len(data.sizes) + 1)), 1)
        ]
        entry = {"variant": run.variant, "seed": spec.seed, "dataset": spec.data.name}
        entry |= {
            "classes": len(data.class_names),
            "size": data.train.pipeline.size,
            "tasks": tasks,
        }
        entry |= {"split": spec.evaluation.split, "skip_unreadable": spec.data.skip_unreadable}
        entry |= {"notes": data.notes, "unreadable": data.unreadable}
        found.setdefault(repr((spec.data, spec.scenario, spec.evaluation.split)), entry)
    return list(found.values())

"""Getting a named set's files before they are read, as a step that can show its progress."""

from collections.abc import Iterator
from pathlib import Path

from stabgap import registry
from stabgap.data.sets.common import Published
from stabgap.data.source import locate
from stabgap.spec.sections import DataConfig


def fetch(config: DataConfig, root: Path) -> Iterator[str]:
    """Yields sentences of progress, and none if the files are there."""
    dataset = registry.find("dataset", config.name).component
    if issubclass(dataset, Published):
        yield from dataset(config).obtain(locate(config.path or config.name, root))

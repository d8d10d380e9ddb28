"""What the named sets share: finding their files, or unpacking or downloading them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from stabgap import registry
from stabgap.data.cache import one_at_a_time
from stabgap.data.images.decoding import Reading
from stabgap.data.images.defaults import photograph_defaults, stated_size
from stabgap.data.readers.folders import read_folders, split_folders
from stabgap.data.readers.tables import in_plain_order
from stabgap.data.sets.download import Remote, download, unpack
from stabgap.data.source import Dataset, Source, locate
from stabgap.errors import DataError
from stabgap.spec.schema import DataConfig


def holding(path: Path, marker: str, *subfolders: str) -> Path | None:
    """Return the folder that has the marker file: `path` itself, or one of the subfolders."""
    places = [path, *(path / name for name in subfolders)]
    return next((place for place in places if any(place.glob(marker))), None)


class Published(Dataset):
    """A set in the layout that it was published in, or else sorted into class folders."""

    published = True
    homes: ClassVar[Sequence[str]] = ()
    """Folders that its archives unpack to."""
    archives: ClassVar[Sequence[str]] = ()
    """Files that are unpacked if they lie in the folder."""

    def find(self, path: Path) -> Path | None:
        """Return the folder with the published files, if they are there."""
        raise NotImplementedError

    def wanted(self) -> str:
        """Tell the user what to put in the folder."""
        return (
            f"{self.archives[0]}, its folder {self.homes[0]}, "
            "or train/<class>/ and test/<class>/ folders"
        )

    def packed(self, path: Path) -> list[Path]:
        """Return the archives that are there to unpack."""
        return [path / name for name in self.archives if (path / name).is_file()]

    def remotes(self) -> Sequence[Remote]:
        return ()

    def read(self, root: Path) -> Source:
        raise NotImplementedError

    def order(self, folders: Collection[str]) -> list[str]:
        """Put the names of class folders in the published order."""
        return in_plain_order(folders)

    def sorted_copy(self, path: Path) -> Path | None:
        """Return the folder that holds `train/<class>/`, if the set is to be read so."""
        places = (path, *(path / home for home in self.homes))
        return next((place for place in places if split_folders(place)), None)

    def read_sorted(self, root: Path) -> Source:
        return read_folders(root, self.order)

    def load(self, path: Path) -> Source:
        list(self.obtain(path))
        try:
            copy = self.sorted_copy(path)
            source = self.read_sorted(copy) if copy else self.read(self.find(path) or path)
        except (KeyError, ValueError) as error:
            raise DataError(f"the lists in {path} disagree at {error}; unpack it again.") from None
        return source.with_splits(lambda split: replace(split, reading=Reading(as_published=True)))

    def obtain(self, path: Path) -> Iterator[str]:
        """Unpack or download missing files, once however many runs ask, and yield progress."""
        if self._is_there(path):
            return
        packed = self.packed(path)
        remotes = self.remotes() if self.config.download and not packed else ()
        failure, cause = "", None
        if packed or remotes:
            try:
                with one_at_a_time(path / ".download.lock"):
                    if not self._is_there(path):
                        yield from self._fetch(path, remotes)
            except Exception as error:  # the network, the disk, or any archive format's own
                verb = "Downloading" if remotes else "Unpacking"
                failure = f" {verb} failed: {' '.join(str(error).split())[:200]}"
                cause = error
        if not self._is_there(path):
            raise DataError(
                f"data.path: put {self.wanted()} in {path}, or set data.path to the folder that "
                f"has it.{failure}"
            ) from cause

    def _is_there(self, path: Path) -> bool:
        return bool(self.sorted_copy(path) or self.find(path))

    def _fetch(self, path: Path, remotes: Sequence[Remote]) -> Iterator[str]:
        for remote in remotes:
            if not (path / remote.name).is_file():
                yield from download(remote, path)
        for archive in self.packed(path):
            try:
                yield from unpack(archive)
            except Exception:
                if remotes:  # so that the next run downloads it again
                    archive.unlink()
                raise


class Photographs(Published):
    """A set whose images are prepared by ImageNet's recipe."""

    squash: ClassVar[bool] = False
    """Whether whole images are scaled to a square, whatever their shape."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**photograph_defaults(stated_size(stated, 224), squash=cls.squash), **cls.defaults}


def fetch(config: DataConfig, root: Path) -> Iterator[str]:
    """Get a named set's files if they are missing, and yield sentences of progress meanwhile."""
    dataset = registry.find("dataset", config.name).component
    if issubclass(dataset, Published):
        yield from dataset(config).obtain(locate(config.path or config.name, root))


def table(file: Path, columns: int) -> list[list[str]]:
    """Read a text file of fields split by white space, of which the last may hold spaces."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"cannot read {file} ({error}); unpack the archive again.") from None
    rows = [line.strip().split(maxsplit=columns - 1) for line in lines if line.strip()]
    if any(len(row) != columns for row in rows):
        raise DataError(f"every line of {file} needs {columns} fields; unpack the archive again.")
    return rows

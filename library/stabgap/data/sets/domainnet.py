"""DomainNet, as its authors publish it: a zip file and two lists for each domain."""

from pathlib import Path

from stabgap.data.readers.tables import Record, source_of
from stabgap.data.sets.published import Photographs, holding, table
from stabgap.data.source import Source
from stabgap.errors import some
from stabgap.registry import register

DOMAINS = ("real", "quickdraw", "painting", "sketch", "infograph", "clipart")
"""In the order in which papers learn them."""


@register("domainnet")
class DomainNet(Photographs):
    """DomainNet: 345 classes in six domains, such as photographs, sketches and clip art."""

    classes = 345
    homes = ("DomainNet", "domainnet", "domain_net")
    archives = tuple(f"{domain}.zip" for domain in DOMAINS)

    def find(self, path: Path) -> Path | None:
        places = () if self.packed(path) else (path, *(path / home for home in self.homes))
        return next(filter(_lists, places), None)

    def sorted_copy(self, path: Path) -> None:
        """Never read class folders: only the lists have the labels' numbers."""

    def wanted(self) -> str:
        return "each domain's zip file or folder, with <domain>_train.txt and <domain>_test.txt,"

    def packed(self, path: Path) -> list[Path]:
        return [file for file in super().packed(path) if not file.with_suffix("").is_dir()]

    def read(self, root: Path) -> Source:
        lists = _lists(root)
        names: dict[int, str] = {}
        splits: dict[str, list[Record]] = {"train": [], "test": []}
        for split, records in splits.items():
            for domain, folder in lists.items():
                for file, number in table(folder / f"{domain}_{split}.txt", 2):
                    name = names.setdefault(int(number), file.rpartition("/")[0].rpartition("/")[2])
                    records.append(Record(f"{root}/{file}", name, domain))
        lacking = [domain for domain in DOMAINS if domain not in lists]
        notes = [f"This copy of domainnet lacks the folders or lists of {some(lacking)}."]
        order = [names[number] for number in sorted(names)]
        return source_of(splits, notes if lacking else [], lambda _: order, list(lists))


def _lists(root: Path) -> dict[str, Path]:
    """Return the folder with the lists of each domain whose images are there."""
    found = {
        domain: holding(root, f"{domain}_train.txt", "txt", "splits", "image_list", domain)
        for domain in DOMAINS
        if (root / domain).is_dir()
    }
    return {domain: folder for domain, folder in found.items() if folder}

"""Ready specs. Each file's first line is a comment that says what it reproduces."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    text: str


def recipes() -> dict[str, Recipe]:
    texts = {f.stem: f.read_text("utf-8") for f in sorted(Path(__file__).parent.glob("*.yaml"))}
    return {
        name: Recipe(name, text.partition("\n")[0].lstrip("# "), text)
        for name, text in texts.items()
    }

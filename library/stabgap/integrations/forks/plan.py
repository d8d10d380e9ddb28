"""What a measured command is told before it starts: its adapters, and what to send when."""

import ast
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from stabgap.errors import SpecError, StabgapError
from stabgap.evaluation.entries import build_metrics, classifier_entries
from stabgap.evaluation.scoring import Scorer
from stabgap.spec.schema import Evaluation

INSIDE = Path(__file__).parent / "inside"
BUILT_IN = {"pycil": "PyCIL or PILOT", "mammoth": "Mammoth"}
"""The name of each built-in adapter, and the code bases that it knows."""
_WATCHED = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
_PYTHON = re.compile(r"python[\d.]*")


class AdapterEntry(TypedDict):
    file: str
    built_in: bool
    name: str
    """The adapter's class."""
    module: str
    function: str
    """The function of that module which begins a run."""


class Plan(TypedDict):
    adapters: list[AdapterEntry]
    head: bool
    """Whether the method's own answers are wanted."""
    roles: list[str]
    """The examples whose features are wanted."""
    every_epochs: int
    from_task: int


def check_evaluation(evaluation: Evaluation) -> Scorer:
    """Refuse what needs more than a command's predictions and features, and return its scorer."""
    entries = classifier_entries(evaluation.classifiers)
    scorer = Scorer(entries, build_metrics(evaluation.metrics))
    if evaluation.explain:
        raise SpecError(
            "evaluation.explain",
            "stabgap cannot swap the parts of a command's network; remove this key. "
            "The view `repair` does not need it.",
        )
    if evaluation.split != "test":
        raise SpecError(
            "evaluation.split", "a command chooses the images that it scores; remove this key."
        )
    if scorer.reads_weights:
        raise SpecError(
            "evaluation.metrics",
            "a command sends no weights; leave out the metrics that read them.",
        )
    for fitter in scorer.fitters:
        config = fitter.config
        other_weights = config.weights != "live" or fitter.classifier.follows_drift
        if config.layer is not None or other_weights or config.fit_on == "memory":
            raise SpecError(
                "evaluation.classifiers",
                f"{config.label} needs more than the final features of the present weights, on "
                "the available or the seen images; leave it out.",
            )
    return scorer


def make_plan(evaluation: Evaluation, adapters: list[AdapterEntry]) -> Plan:
    scorer = check_evaluation(evaluation)
    available, seen = scorer.layers("available"), scorer.layers("seen")
    wanted = {"test": scorer.layers("test"), "task": available or seen}
    wanted |= {"memory": available, "earlier": seen}
    return Plan(
        adapters=adapters,
        head=scorer.reads_logits,
        roles=[role for role, layers in wanted.items() if layers],
        every_epochs=evaluation.every_epochs,
        from_task=evaluation.from_task,
    )


def find_adapters(adapter: str | None, cwd: Path) -> list[AdapterEntry]:
    """Return the adapters of a file, or the built-in one of a name, or else all built-in ones."""
    if adapter is not None and adapter not in BUILT_IN:
        return _read_adapters(cwd / Path(adapter).expanduser(), built_in=False)
    files = [
        INSIDE / "stabgap_inside" / f"{name}.py" for name in BUILT_IN if adapter in (None, name)
    ]
    return [entry for file in files for entry in _read_adapters(file, built_in=True)]


def _read_adapters(file: Path, *, built_in: bool) -> list[AdapterEntry]:
    """Read a file without running it, since what it imports may be only in the command's Python."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except OSError as error:
        raise StabgapError(
            f"cannot read the adapter {file}: {error.strerror}; give a Python file, or one of: "
            f"{', '.join(BUILT_IN)}."
        ) from None
    except (SyntaxError, ValueError) as error:
        raise StabgapError(f"the adapter {file} is not valid Python: {error}.") from None
    entries = []
    for definition in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for statement in definition.body:
            match statement:
                case ast.Assign([ast.Name("watches")], ast.Constant(str(watches))):
                    if not (found := _WATCHED.fullmatch(watches)) or found[1] == "__main__":
                        raise StabgapError(
                            f"{definition.name} in {file} watches {watches!r}; write "
                            "module:function, of a module that the command imports."
                        )
                    entries.append(
                        AdapterEntry(
                            file=os.fspath(file),
                            built_in=built_in,
                            name=definition.name,
                            module=found[1],
                            function=found[2],
                        )
                    )
    if not entries:
        raise StabgapError(f'{file} has no adapter: a class with watches = "module:function".')
    return entries


def require_known_files(
    command: Sequence[str], adapters: list[AdapterEntry], cwd: Path, env: Mapping[str, str]
) -> None:
    """Refuse `python SCRIPT` if no watched module is near it. Other commands are let through."""
    scripts = [cwd / word for word in command[1:] if not word.startswith("-")][:1]
    if not _PYTHON.fullmatch(Path(command[0]).name) or not scripts:
        return
    if scripts[0].suffix != ".py" or not scripts[0].is_file():
        return
    folders = [cwd, *scripts[0].resolve().parents[:2]]
    folders += [cwd / folder for folder in env.get("PYTHONPATH", "").split(os.pathsep)]
    for entry in adapters:
        path = entry["module"].replace(".", "/")
        for file in (f / name for f in folders for name in (f"{path}.py", f"{path}/__init__.py")):
            if file.is_file() and entry["function"].encode() in file.read_bytes():
                return
    raise StabgapError(
        f"{scripts[0]} is in no code base that stabgap knows, so it was not started. "
        f"{looked_for(adapters)} If that module lies elsewhere, name its adapter: "
        f"{' or '.join(BUILT_IN)}."
    )


def looked_for(adapters: list[AdapterEntry]) -> str:
    """Return two sentences: the functions that are watched, and how to add one."""
    functions = []
    for entry in adapters:
        who = BUILT_IN[Path(entry["file"]).stem] if entry["built_in"] else entry["name"]
        functions.append(f"{entry['function']} in the module {entry['module']} ({who})")
    return (
        f"stabgap looked for {' and for '.join(functions)}. "
        "An adapter teaches it another code base: see docs/measure.md."
    )

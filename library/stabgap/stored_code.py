"""A folder's Python files as one archive, which goes with an experiment."""

import ast
import hashlib
import io
import os
import shutil
import subprocess
import sys
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from stabgap.errors import SpecError

MAX_ARCHIVE = 1 << 20
MAX_SOURCE = 8 << 20
MAX_FILES = 2000
Files = Mapping[str, bytes]
"""By their paths within the folder."""
_TOO_LARGE = (
    f"the Python files pass the limit of {MAX_FILES:,} files, {MAX_SOURCE >> 20} MiB, or "
    f"{MAX_ARCHIVE >> 20} MiB compressed; name a smaller folder, or list some in .gitignore."
)


def collect(folder: Path) -> Files:
    """Without what is hidden, ignored by git, or in a virtual environment."""
    if not folder.is_dir():
        raise SpecError("code", f"{folder} is not a folder; name the one that holds your files.")
    found: dict[str, bytes] = {}
    room = MAX_SOURCE
    for file in _walk(folder := folder.resolve()):
        try:
            if (room := room - file.stat().st_size) < 0 or len(found) == MAX_FILES:
                raise SpecError("code", _TOO_LARGE)
            found[file.relative_to(folder).as_posix()] = file.read_bytes()
        except OSError as error:
            raise SpecError("code", f"cannot read {file}: {error.strerror}.") from None
    if not found:
        raise SpecError("code", f"{folder} has no Python file that is not hidden or in .gitignore.")
    return found


def _walk(folder: Path) -> Iterator[Path]:
    from pathspec import GitIgnoreSpec

    rules: dict[Path, GitIgnoreSpec] = {}

    def read_rules(place: Path) -> None:
        if (file := place / ".gitignore").is_file():
            rules[place] = GitIgnoreSpec.from_lines(file.read_text("utf-8-sig").splitlines())

    def wanted(path: Path, ending: str = "") -> bool:
        nearest_first = (place for place in path.parents if place in rules)
        verdicts = (rules[p].check_file(f"{path.relative_to(p)}{ending}") for p in nearest_first)
        ignored = next((own.include for own in verdicts if own.include is not None), False)
        return not (ignored or path.name.startswith("."))

    above = [folder, *folder.parents]
    top = next((n for n, place in enumerate(above) if (place / ".git").exists()), 0)
    for place in above[1 : top + 1]:
        read_rules(place)
    for parent, folders, names in os.walk(folder):
        read_rules(here := Path(parent))
        own = [name for name in sorted(folders) if wanted(here / name, "/")]
        folders[:] = [name for name in own if not _is_environment(here / name)]
        yield from (here / n for n in sorted(names) if n.endswith(".py") and wanted(here / n))


def _is_environment(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))


def git_state(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether the folder's Python files differ from it, if it is in a checkout."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True).stdout.decode()

    if not (shutil.which("git") and (commit := git("rev-parse", "--verify", "HEAD").strip())):
        return None, None
    return commit, bool(git("status", "--porcelain", "--untracked-files=all", "--", "*.py"))


def digest(files: Files) -> str:
    lines = (f"{hashlib.sha256(files[name]).hexdigest()} {name}\0" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def pack(files: Files) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(_checked(name)), files[name], zipfile.ZIP_DEFLATED)
    if packed.tell() > MAX_ARCHIVE:
        raise SpecError("code", _TOO_LARGE)
    return packed.getvalue()


def unpack(packed: bytes) -> Files:
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) > MAX_FILES or sum(own.file_size for own in members) > MAX_SOURCE:
                raise SpecError("code", _TOO_LARGE)
            if any(own.compress_type > zipfile.ZIP_DEFLATED for own in members):
                raise SpecError("code", "compress the archive with deflate.")  # which is bounded
            files = {}
            for member in members:
                with archive.open(member) as file:
                    files[_checked(member.filename)] = file.read(member.file_size + 1)
    except SpecError:
        raise
    except Exception as error:  # zipfile has many ways to say so
        raise SpecError("code", f"this is not a whole zip archive ({error}).") from None
    if both := {str(folder) for name in files for folder in PurePosixPath(name).parents} & {*files}:
        raise SpecError("code", f"{min(both)} is both a file and a folder; rename one.")
    return files


def _checked(name: str) -> str:
    plain = all(0 < len(part) <= 80 and part[0] != "." for part in name.split("/"))
    if not (plain and name.endswith(".py") and name.isprintable() and len(name) <= 250):
        raise SpecError("code", f"{name!r} is not a plain, relative path of a Python file.")
    return name


def write(files: Files, folder: Path) -> None:
    """Each file appears whole, since another process may be writing and importing the same."""
    for name, source in files.items():
        if not ((file := folder / name).is_file() and file.read_bytes() == source):
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_name(f".{uuid.uuid4().hex}")).write_bytes(source)
            draft.replace(file)


def install(packed: bytes, folder: Path) -> list[str]:
    """Make the files importable in this process. Returns the modules that register something."""
    files = unpack(packed)
    for name in files:
        top = name.partition("/")[0].removesuffix(".py")
        if top in sys.stdlib_module_names or top == "stabgap":
            raise SpecError("code", f"{name} would hide the module {top}; rename or ignore it.")
    write(files, folder)
    sys.path.insert(0, str(folder))
    plugins = (name.removesuffix(".py") for name in files if _registers(name, files[name]))
    return [name.removesuffix("/__init__").replace("/", ".") for name in plugins]


def _registers(name: str, source: bytes) -> bool:
    """The other files may be scripts, which do their work when they are imported."""
    if b"stabgap" not in source or b"register" not in source:
        return False
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError) as error:
        raise SpecError("code", f"{name} is not valid Python: {error}") from None
    aliases = [n for n in nodes if isinstance(n, ast.alias) and n.name == "stabgap"]
    calls = {f"{alias.asname or alias.name}.register" for alias in aliases}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "stabgap":
            calls |= {a.asname or "register" for a in node.names if a.name in ("register", "*")}
    return any(isinstance(node, ast.Call) and ast.unparse(node.func) in calls for node in nodes)

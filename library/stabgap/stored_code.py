"""A folder's code as one archive, which goes with an experiment."""

import ast
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PurePosixPath

from stabgap.errors import SpecError

MAX_ARCHIVE = 8 << 20
MAX_SOURCE = 32 << 20
MAX_FILES = 5000
PYTHON_FILES = (".py",)
COMMAND_FILES = (*PYTHON_FILES, ".sh", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")
"""A command needs its scripts and configuration files too."""
Files = Mapping[str, bytes]
"""The content of each file, by its path within the folder."""
_TOO_LARGE = (
    f"the files pass the limit of {MAX_FILES:,} files, {MAX_SOURCE >> 20} MiB, or "
    f"{MAX_ARCHIVE >> 20} MiB compressed; name a smaller folder, or list some in .gitignore."
)


def collect(folder: Path, suffixes: tuple[str, ...] = PYTHON_FILES) -> Files:
    """Read the files below a folder that have one of these suffixes.

    It leaves out what git ignores, hidden files, virtual environments, and links to anything
    but another of these files.
    """
    if not folder.is_dir():
        raise SpecError("code", f"{folder} is not a folder; name the one that holds your files.")
    folder = folder.resolve()
    candidates = set(_wanted_files(folder, suffixes))
    found: dict[str, bytes] = {}
    room = MAX_SOURCE
    for file in sorted(candidates):
        if not file.is_file() or file.resolve() not in candidates:
            continue
        try:
            room -= file.stat().st_size
            if room < 0 or len(found) == MAX_FILES:
                raise SpecError("code", _TOO_LARGE)
            found[file.relative_to(folder).as_posix()] = file.read_bytes()
        except OSError as error:
            raise SpecError("code", f"cannot read {file}: {error.strerror}.") from None
    if not found:
        raise SpecError("code", f"{folder} has no Python file that is not hidden or git-ignored.")
    return found


def _wanted_files(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    @cache
    def is_wanted(path: Path) -> bool:
        if path == folder:
            return True
        return is_wanted(path.parent) and not (path.name.startswith(".") or _is_environment(path))

    for name in _not_ignored(folder, suffixes):
        path = folder / name
        if path == folder or not is_wanted(path.parent) or path.name.startswith("."):
            continue
        if path.suffix in suffixes and not path.is_dir():
            yield path
        elif (path / ".git").exists() and not path.is_symlink() and is_wanted(path):
            # git lists a checkout within this one as one entry.
            yield from _wanted_files(path, suffixes)


def _is_environment(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))


def _not_ignored(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Ask git what it tracks or would add that may be code, by paths within the folder."""
    listing = ("ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
    listed = _git(folder, *listing)
    if b"not a git repository" in listed.stderr:
        # An empty repository elsewhere lets git apply the folder's own .gitignore files.
        with tempfile.TemporaryDirectory() as repository:
            _git(folder, "init", "--bare", repository)
            listed = _git(folder, f"--git-dir={repository}", "--work-tree=.", *listing)
    if listed.returncode:
        cause = listed.stderr.decode(errors="replace").strip()
        raise SpecError("code", f"git cannot list the files in {folder}: {cause}")
    # Untracked files, tagged `?`, may be a million images, too many to look at one by one.
    entries = os.fsdecode(listed.stdout).split("\0")[:-1]
    return [entry[2:] for entry in entries if entry[0] != "?" or entry.endswith((*suffixes, "/"))]


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    if not shutil.which("git"):
        raise SpecError("code", "git decides which files are sent, and is missing; install it.")
    in_english = os.environ | {"LC_ALL": "C"}
    return subprocess.run(["git", "-C", folder, *words], env=in_english, capture_output=True)


def git_state(
    folder: Path, suffixes: tuple[str, ...] = PYTHON_FILES
) -> tuple[str | None, bool | None]:
    """Return the folder's commit and whether these kinds of file differ from it, or two Nones."""
    commit = _git(folder, "rev-parse", "--verify", "HEAD").stdout.decode().strip()
    if not commit:
        return None, None
    patterns = [f"*{suffix}" for suffix in suffixes]
    changes = _git(folder, "status", "--porcelain", "--untracked-files=all", "--", *patterns)
    return commit, bool(changes.stdout)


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
            if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_SOURCE:
                raise SpecError("code", _TOO_LARGE)
            if any(member.compress_type > zipfile.ZIP_DEFLATED for member in members):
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
    plain = all(
        0 < len(part.encode(errors="replace")) <= 240 and part[0] != "." for part in name.split("/")
    )
    if not (plain and name.endswith(COMMAND_FILES) and name.isprintable() and len(name) <= 500):
        raise SpecError("code", f"{name!r} is not a plain, relative path of code or settings.")
    return name


def write(files: Files, folder: Path) -> None:
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)


def plugin_modules(files: Files) -> list[str]:
    """Name the modules that are plug-ins."""
    found = [name for name in files if name.endswith(".py") and _registers(name, files[name])]
    return [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in found]


def make_importable(files: Files, folder: Path) -> list[str]:
    """Name the plug-ins among `files` and, if there are any, put their folder on the path."""
    if not (plugins := plugin_modules(files)):
        return []  # a command's folder may well have a `datasets` or a `timm` of its own
    for name in files:
        top = name.partition("/")[0].removesuffix(".py")
        if name.endswith(".py") and (top in sys.stdlib_module_names or top == "stabgap"):
            raise SpecError("code", f"{name} would hide the module {top}; rename or ignore it.")
    sys.path.insert(0, str(folder))
    return plugins


def _registers(name: str, source: bytes) -> bool:
    """Tell whether a file calls `register`. Others may be scripts, which must not be imported."""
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

"""The scripts and files that runs depend on. Each is read once, and runs are given a copy of it."""

import ast
import functools
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import ROOT, digest
from sweep_flags import Point, Types, flag_types, spell

from evaluate import InputError, import_script, object_file, object_folder, require, user_path

TRAINERS = {"teacher": "teacher_sac.py", "student": "distill_student.py"}
NAMES_USED = {  # what a copy of each trainer must still define
    "teacher": ("Args", "parse_flags", "gigabytes_needed", "recording_bytes", "parse_takes"),
    "student": (
        "Args",
        "parse_flags",
        "gigabytes_needed",
        "named_teacher",
        "load_teacher",
        "camera_range",
    ),
}
BUFFER_SOURCES = sorted(file for file in ROOT.glob("csrc/*") if file.suffix in (".cpp", ".h"))
READ_ONLY = 0o444


@dataclass(frozen=True)
class Input:
    """A file's bytes as they were when the runs were planned."""

    content: bytes = field(repr=False)
    suffix: str

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.content)

    def path_in(self, out: Path) -> Path:
        return out.absolute() / "inputs" / f"{self.digest}{self.suffix}"

    def copy_into(self, out: Path) -> None:
        self.write(self.path_in(out))

    def write(self, path: Path) -> None:
        if path.exists():
            unchanged = path.read_bytes() == self.content
            require(unchanged, f"{path} has been changed, but runs depend on it; move it away")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")  # another sweep may share `out`
        try:
            partial.write_bytes(self.content)
            partial.chmod(READ_ONLY)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class ObjectCopy:
    """An object's folder as it was when the runs were planned."""

    name: str
    files: dict[Path, Input]

    @staticmethod
    def of(name: str) -> ObjectCopy:
        folder = object_folder(name)
        paths = [folder / "object.json", *sorted(folder.rglob("*.obj"))]
        files = {path.relative_to(folder): Input(object_file(path), path.suffix) for path in paths}
        return ObjectCopy(name, files)

    @property
    def digest(self) -> str:
        return digest(" ".join(file.digest for file in self.files.values()).encode())

    def home_in(self, out: Path) -> Path:
        return out.absolute() / "inputs" / f"objects-{self.digest}"

    def copy_into(self, out: Path) -> None:
        for path, file in self.files.items():
            file.write(self.home_in(out) / self.name / path)


@dataclass(frozen=True, eq=False)
class Script:
    """A trainer, or a user's copy of one."""

    role: str
    path: Path
    source: Input
    module: Any
    types: Types

    def parse(self, point: Point) -> Any:
        """What the script itself makes of these flags: its own Args."""
        words = spell(point, self.types)
        try:
            with self.reporting_errors(), redirect_stderr(io.StringIO()):
                return self.module.parse_flags(words)
        except SystemExit:  # from tyro, for a type that sweep_flags.py does not check
            raise InputError(f"{self.path.name} cannot read {' '.join(words)}") from None

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Each script has its own InputError, and an edited one can fail in any way."""
        try:
            yield
        except (InputError, self.module.InputError, OSError) as error:
            raise InputError(one_line(error)) from None
        except Exception as error:
            cause = f"{type(error).__name__}: {one_line(error)}"
            raise InputError(f"{self.path} is broken: {cause}") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).splitlines())


@functools.cache
def buffer_digest() -> str:
    """The replay buffer is the only code of ours that a trainer imports."""
    return digest(b"".join(file.read_bytes() for file in BUFFER_SOURCES))


def read_script(role: str, name: str | None) -> Script:
    """The script at this path. A trainer's bare name also finds the checkout's."""
    require(name != "", "--script is empty")
    path = user_path(name) if name else ROOT / TRAINERS[role]
    if name in TRAINERS.values() and not path.exists():
        path = ROOT / path
    require(path.is_file() and path.suffix == ".py", f"{path} is not a Python script")
    return load_script(role, path.resolve(), path.read_bytes())


@functools.cache
def load_script(role: str, path: Path, content: bytes) -> Script:
    not_a_copy = f"{path} is not a copy of {TRAINERS[role]}"
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {path}: {type(error).__name__}: {error}") from None
    # These checks come first, so that importing never runs a script of another kind.
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for name in (*NAMES_USED[role], "InputError"):
        require(name in defined, f"{not_a_copy}: it does not define {name}")
    require(has_main_guard(tree), f'{not_a_copy}: it has no `if __name__ == "__main__"`')
    check_stands_alone(tree, path)

    try:
        module = import_script(path)
        types = flag_types(module.Args)
    except InputError as error:
        raise InputError(one_line(error)) from None
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"cannot import {path}: {cause}") from None
    require(path.read_bytes() == content, f"{path} changed as it was read; repeat the command")
    return Script(role, path, Input(content, ".py"), module, types)


def has_main_guard(tree: ast.Module) -> bool:
    conditions = [ast.unparse(node.test) for node in tree.body if isinstance(node, ast.If)]
    return "__name__ == '__main__'" in conditions


def check_stands_alone(tree: ast.Module, path: Path) -> None:
    """A run gets a copy of the script alone, from which its neighbours cannot be imported."""
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    packages = {module.partition(".")[0] for module in modules}
    homes = (path.parent, ROOT, ROOT / "benchmark")
    for package in sorted(packages - sys.stdlib_module_names):
        is_neighbour = any((home / f"{package}.py").is_file() for home in homes)
        require(not is_neighbour, f"{path} imports {package}.py; a swept script must stand alone")

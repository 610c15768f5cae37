"""Read flags that take several values each, and check them against a dataclass's types."""

import itertools
import shlex
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from evaluate import InputError, require

type Grid = dict[str, list[str]]  # {"seed": ["1", "2"], "no-cuda": []}
type Point = dict[str, str]  # {"seed": "1", "cuda": "false"}
type Types = dict[str, Any]  # {"seed": int, "cuda": bool}

NUMBERS = {int: "a whole number", float: "a number"}


def read_grid(words: list[str]) -> Grid:
    grid: Grid = {}
    name = None
    for word in words:
        if word.startswith("--"):
            name, *attached = word.removeprefix("--").split("=", 1)
            name = name.replace("_", "-")
            require(name not in grid, f"--{name} is given twice; list its values after one flag")
            grid[name] = attached
        elif name is None:
            raise InputError(f"{word!r} follows no flag")
        else:
            grid[name].append(word)
    return grid


def read_line(line: str) -> Grid:
    """The flags in one string, such as "--width 8 --no-cuda"."""
    try:
        return read_grid(shlex.split(line))
    except ValueError as error:
        raise InputError(f"cannot read the flags {line!r}: {error}") from None


def flag_types(args_class: type) -> Types:
    hints = get_type_hints(args_class)
    return {field.name.replace("_", "-"): hints[field.name] for field in fields(args_class)}


def is_known(name: str, types: Types) -> bool:
    return name in types or types.get(name.removeprefix("no-")) is bool


def points(grid: Grid, types: Types) -> Iterator[Point]:
    """Every combination of the values of those flags that are among `types`."""
    choices: Grid = {}
    for name, words in grid.items():
        if not is_known(name, types):
            continue
        if name not in types:
            require(not words, f"--{name} takes no value")
            name, words = name.removeprefix("no-"), ["false"]
        require(name not in choices, f"--{name} is given both with and without no-")
        choices[name] = checked_values(name, words, types[name])
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def checked_values(name: str, words: list[str], kind: Any) -> list[str]:
    """A flag's values. One that is a tuple becomes its words, joined by spaces."""
    if kind is bool:
        for word in words:
            require(
                word.lower() in ("true", "false"), f"--{name} takes true or false, not {word!r}"
            )
        return [word.lower() for word in words] or ["true"]

    require(words, f"--{name} needs a value")
    parts = tuple_parts(kind)
    if not parts:
        for word in words:
            check_word(name, word, kind)
        return words

    if ... in parts:  # any length, so each value is one quoted string
        for word in " ".join(words).split():
            check_word(name, word, parts[0])
        return words

    words = " ".join(words).split()
    size = len(parts)
    require(len(words) % size == 0, f"--{name} takes {size} words for each of its values")
    for word, part in zip(words, itertools.cycle(parts)):
        check_word(name, word, part)
    return [" ".join(value) for value in itertools.batched(words, size, strict=True)]


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) is Union else (kind,)


def tuple_parts(kind: Any) -> tuple[Any, ...]:
    """The types in a flag that takes several words, and nothing for any other flag."""
    for option in alternatives(kind):
        if get_origin(option) is tuple:
            return get_args(option)
        if get_origin(option) is list:
            return (*get_args(option), ...)
    return ()


def check_word(name: str, word: str, kind: Any) -> None:
    """Refuse in one line what tyro would refuse in a box. Unusual types are left to tyro."""
    expected: list[str] = []
    for option in alternatives(kind):
        if option in NUMBERS:
            if is_number(word, option):
                return
            expected.append(NUMBERS[option])
        elif option is NoneType or get_origin(option) is Literal:
            choices = [str(choice) for choice in get_args(option) or [None]]
            if word in choices:
                return
            expected += choices
        else:
            return
    raise InputError(f"--{name} takes {' or '.join(expected)}, not {word!r}")


def is_number(word: str, kind: type) -> bool:
    try:
        kind(word)
    except ValueError:
        return False
    return True


def spell(point: Point, types: Types) -> list[str]:
    """A point as a command line."""
    words = []
    for name, value in point.items():
        if types[name] is bool:
            words.append(f"--{name}" if value == "true" else f"--no-{name}")
        elif tuple_parts(types[name]):
            words += [f"--{name}", *value.split()]
        else:
            words.append(f"--{name}={value}")  # the = lets a value begin with a dash
    return words

"""What the benchmarks share: naming the hardware, and writing results without destroying work."""

import hashlib
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from evaluate import check_output, prepare_output, require, usable_cores, user_path

ROOT = Path(__file__).resolve().parents[1]
DIGEST_LENGTH = 10  # hexadecimal digits
STAMP = re.compile(r"<!-- Written by [^\n]*; digest (\w+)\. -->\n")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    model = found[1] if found else platform.processor()
    instructions = torch.backends.cpu.get_cpu_capability()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{model} ({instructions}), {usable_cores()} cores{gpu}"


def check_folder(path: Path) -> Path:
    """A folder to write results or runs into. It need not exist yet."""
    path = user_path(path)
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    require(nearest.is_dir(), f"{nearest} is not a folder")
    require(not (path / "args.json").exists(), f"{path} belongs to a run; name another folder")
    return path


# ---- Results, as JSON ----------------------------------------------------------------------------


def prepare_result(path: Path | None) -> Path | None:
    """Call this before the long work. A result may replace only an earlier timing."""
    if path is None:
        return None
    path = check_output(path)
    is_stream = path.parent in (Path("/dev"), Path("/dev/fd"))
    if path.is_file() and not is_stream and path.stat().st_size > 0:
        require(is_timing(path), f"{path} exists, and is not an earlier timing; name another file")
    return prepare_output(path)


def is_timing(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    # Only the files that reproduce.py keeps have a folder.
    return isinstance(content, dict) and "hardware" in content and "folder" not in content


def write_result(result: dict[str, Any], path: Path | None) -> None:
    if path := prepare_result(path):
        machine = {"hardware": hardware(), "torch": torch.__version__}
        path.write_text(json.dumps(machine | result, indent=1, default=str) + "\n")


# ---- Reports, as Markdown ------------------------------------------------------------------------


def check_report(path: Path) -> Path:
    """A report may replace only an earlier one that nobody has edited since."""
    path = user_path(path)
    if not path.is_file():
        return check_output(path)
    text = path.read_text(encoding="utf-8", errors="replace")
    stamp = STAMP.match(text)
    untouched = stamp and stamp[1] == digest(text[stamp.end() :].encode())
    require(
        untouched or not text,
        f"{path} has been edited, or is not a report that can be rebuilt; move it away",
    )
    require(os.access(path, os.W_OK), f"cannot write to {path}")
    return path


def prepare_report(path: Path) -> Path:
    path = check_report(path)
    return path if path.exists() else prepare_output(path)


def write_report(text: str, path: Path, author: str) -> None:
    """The first line, a comment, holds the digest by which `check_report` notices an edit."""
    stamp = f"<!-- Written by {author}; digest {digest(text.encode())}. -->\n"
    prepare_report(path).write_text(stamp + text, encoding="utf-8")

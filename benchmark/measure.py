"""What the speed scripts share: naming the hardware, and writing a result."""

import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{model[1] if model else platform.processor()} ({instructions}), {os.cpu_count()} cores{gpu}"


def write_result(result: dict[str, Any], path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"hardware": hardware(), "torch": torch.__version__} | result, indent=1) + "\n")

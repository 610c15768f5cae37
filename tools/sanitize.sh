#!/usr/bin/env bash
# Builds csrc/ with the address and undefined-behaviour sanitizers in a temporary folder, and runs the replay
# tests against that build. Needs Linux, g++, and a Python ($PYTHON) with pybind11, numpy and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
mkdir "$build/viewdistill"
touch "$build/viewdistill/__init__.py"

read -ra includes <<<"$("$python" -m pybind11 --includes)"
g++ -std=c++17 -Og -g1 -shared -fPIC -fvisibility=hidden -pthread -Wall -Wextra -D_GLIBCXX_ASSERTIONS \
    -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
    "${includes[@]}" csrc/*.cpp -o "$build/viewdistill/replay.so"

# Python itself is not instrumented, so the runtime has to be loaded first, with libstdc++ for its exception
# hook. Leak checks are off because Python keeps memory until it exits. pytest must leave file descriptor 2
# alone, or a report would vanish with the process.
preload="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
LD_PRELOAD=$preload ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 PYTHONPATH=$build \
    "$python" -c '
import sys

import pytest
from viewdistill import replay

if not replay.__file__.startswith(sys.argv[1]):
    sys.exit(f"loaded {replay.__file__}, which is not the sanitized build")
print("testing", replay.__file__)
sys.exit(pytest.main(["-q", "--capture=sys", "-k", "not torch", "tests/test_augment.py", "tests/test_replay.py"]))
' "$build"

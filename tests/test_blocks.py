"""The scripts stand alone, and their shared blocks agree."""

import ast
import sys

import pytest
from sync_blocks import ROOT, main

SCRIPTS = sorted(ROOT.glob("*.py"))


def test_every_copy_matches_its_owner():
    main(check=True)


def test_an_edited_copy_is_caught_and_put_right(tmp_path):
    block = "# >>> sums (owner: a.py)\nx = {}\n# <<< sums\n"
    (tmp_path / "a.py").write_text(block.format(r"'\1'"))
    (tmp_path / "b.py").write_text("before\n" + block.format(2) + "after\n")
    with pytest.raises(SystemExit, match=r"b\.py"):
        main(tmp_path, check=True)
    main(tmp_path)
    assert (tmp_path / "b.py").read_text() == "before\n" + block.format(r"'\1'") + "after\n"


def test_a_lost_marker_is_caught(tmp_path):
    (tmp_path / "a.py").write_text("# >>> sums (owner: a.py)\nx = 1\n")
    with pytest.raises(SystemExit, match="no partner"):
        main(tmp_path)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_imports_nothing_from_the_repo_but_the_replay(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = {path.stem for pattern in ("*.py", "*/*.py") for path in ROOT.glob(pattern)} | {"tools", "benchmark"}
    assert not {name.split(".")[0] for name in imported} & (ours - sys.stdlib_module_names)
    assert {name for name in imported if name.startswith("viewdistill")} <= {"viewdistill.replay"}

"""The scripts stand alone, and their shared blocks agree."""

import ast
import shutil
import sys

import pytest
import sync_blocks
from sync_blocks import ROOT, main

SCRIPTS = [ROOT / name for name in sync_blocks.SCRIPTS]


def test_every_copy_matches_its_owner():
    main(check=True)


@pytest.fixture
def scripts(tmp_path):
    for script in SCRIPTS:
        shutil.copy(script, tmp_path)
    return tmp_path


def edit(script, old, new):
    text = script.read_text()
    assert old in text
    script.write_text(text.replace(old, new))


def contents(folder):
    return {script.name: script.read_text() for script in folder.glob("*.py")}


@pytest.mark.parametrize("edited", ["evaluate.py", "distill_student.py"])
def test_an_edit_in_the_owner_or_in_a_copy_is_carried_to_the_others(edited, scripts):
    edit(scripts / edited, "CONTROL_HZ = 10", r"CONTROL_HZ = 20  # \1")
    with pytest.raises(SystemExit, match="out of date"):
        main(scripts, check=True)
    main(scripts)
    assert all(r"CONTROL_HZ = 20  # \1" in text for text in contents(scripts).values())
    main(scripts, check=True)


def test_two_different_edits_are_refused_and_both_kept(scripts):
    edit(scripts / "evaluate.py", "CONTROL_HZ = 10", "CONTROL_HZ = 20")
    edit(scripts / "real_robot.py", "CONTROL_HZ = 10", "CONTROL_HZ = 30")
    before = contents(scripts)
    with pytest.raises(SystemExit, match=r"evaluate\.py and real_robot\.py"):
        main(scripts)
    assert contents(scripts) == before


def test_an_edit_of_an_older_version_does_not_undo_the_newer_one(scripts):
    edit(scripts / "evaluate.py", "CONTROL_HZ = 10", "CONTROL_HZ = 20")
    main(scripts)
    shutil.copy(ROOT / "real_robot.py", scripts)
    edit(scripts / "real_robot.py", "EPISODE_STEPS = 100", "EPISODE_STEPS = 50")
    with pytest.raises(SystemExit, match="different edits"):
        main(scripts)


def test_a_users_own_copy_of_a_script_is_left_alone(scripts):
    edit(shutil.copy(ROOT / "distill_student.py", scripts / "mine.py"), "HZ = 10", "HZ = 20")
    before = contents(scripts)
    main(scripts)
    assert contents(scripts) == before


def test_a_lost_marker_is_caught(scripts):
    edit(scripts / "evaluate.py", "# <<< task", "#")
    with pytest.raises(SystemExit, match="no partner"):
        main(scripts)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_imports_nothing_from_the_repo_but_the_replay(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    imported = {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = {path.stem for pattern in ("*.py", "*/*.py") for path in ROOT.glob(pattern)} | {
        "tools",
        "benchmark",
    }
    assert not {name.split(".")[0] for name in imported} & (ours - sys.stdlib_module_names)
    assert {name for name in imported if name.startswith("viewdistill")} <= {"viewdistill.replay"}

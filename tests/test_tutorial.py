"""The tutorial runs from top to bottom, and its exercises tell a right answer from a wrong one."""

import copy
import re

import nbformat
import pytest
from fakes.commands import ROOT
from nbclient import NotebookClient


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


@pytest.mark.slow
def test_the_tutorial_runs_and_its_exercises_check_themselves(monkeypatch, tmp_path):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    exercises = [cell for cell in notebook.cells if "# exercise" in cell.source]
    answers = re.findall(
        r"```python\n(.*?)```", "".join(cell.source for cell in notebook.cells), re.S
    )
    solved = copy.deepcopy(exercises)
    for cell, answer in zip(solved, answers, strict=True):
        cell.source = answer + cell.source.partition("\n\n\n")[2]
        cell.id += "-solved"
    notebook.cells += solved

    monkeypatch.setenv("TUTORIAL_STEPS", "40")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": ROOT / "docs"}}).execute()

    assert [printed(cell)[:7] for cell in exercises] == ["Not yet"] * 3
    assert [printed(cell)[:5] for cell in solved] == ["Right"] * 3
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4

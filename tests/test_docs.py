"""Every command in the README and the docs parses, and every link leads somewhere."""

import functools
import importlib
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tyro
from fakes.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands():
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        lines = "".join(re.findall(r"```(?:bash|sh)\n(.*?)```", text, re.S)).splitlines()
        for line in lines + re.findall(r"`(python [^`]+)`", text):
            for part in line.split("&&"):
                if words := shlex.split(part, comments=True):
                    yield pytest.param(words, id=f"{page.name}: {part.strip()[:70]}")


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_parses(words):
    while re.fullmatch(r"[A-Z_]+=.*", words[0]):
        words = words[1:]
    if words[0] == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
            "optional-dependencies"
        ]
        assert {
            name
            for names in re.findall(r"\.\[(.*?)\]", " ".join(words))
            for name in names.split(",")
        } <= set(extras)
    elif words[0] != "python":
        assert (
            words[0]
            in {
                "pytest",
                "jupyter",
                "cp",
                "source",
                "sudo",
                "launch_robot.py",
                "launch_gripper.py",
            }
            or (ROOT / words[0]).is_file()
        )
    elif words[1:3] != ["-m", "venv"]:
        if words[1] == "-m":
            words = ["python", words[2].removeprefix("viewdistill.") + ".py", *words[3:]]
        # The reader makes this copy and adds this object first.
        stand_ins = {"mine.py": "distill_student.py", "duck": "mug"}
        words = [stand_ins.get(word, word) for word in words]
        assert (ROOT / words[1]).is_file()
        module = importlib.import_module(Path(words[1]).stem)
        if module.__name__ == "sweep":
            args, grid = module.read_command_line(words[2:])
            assert module.plan(words[2], grid, args.out, args.train_teachers)
        elif hasattr(module, "Args"):
            tyro.cli(module.Args, args=words[2:])
        else:
            tyro.cli(functools.wraps(module.main)(lambda *_, **__: None), args=words[2:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target

"""The edits in docs/extending.md, applied as a reader would apply them, and run."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from fakes.commands import ROOT, SMALLEST, checkpoint, refusal, rows, succeed

import evaluate

PAGE = (ROOT / "docs/extending.md").read_text()


def apply_edits(script, *headings):
    text = script.read_text()
    for heading in headings:
        section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        for diff in re.findall(r"```diff\n(.*?)```", section, re.S):
            lines = diff.splitlines(keepends=True)
            old = "".join(line[1:] for line in lines if line[0] != "+")
            new = "".join(line[1:] for line in lines if line[0] != "-")
            assert text.count(old) == 1, diff
            text = text.replace(old, new)
    script.write_text(text)
    return script


@pytest.fixture
def mine(tmp_path):
    script = shutil.copy(ROOT / "distill_student.py", tmp_path / "mine.py")
    return apply_edits(script, "A deeper encoder", "A contrastive feature loss")


def test_a_changed_copy_trains_against_the_shipped_teacher_and_is_scored(mine, tmp_path):
    run = tmp_path / "run"
    flags = [*SMALLEST["distill_student.py"], "--run-dir", run]
    subprocess.run([sys.executable, mine, *flags], cwd=tmp_path, check=True)
    assert rows(run)[-1]["losses/feature_loss"] > 0

    layers = len(evaluate.compact_layout(8).convolutions)
    assert "encoder.convolutions" in refusal("evaluate.py", "--checkpoint", run)
    assert not [name for name in checkpoint(run)["weights"] if "head" in name]
    policy = evaluate.load_policy(run, evaluate.import_network(mine))
    assert len(policy.encoder.convolutions) == layers + 1

    score = tmp_path / "score.json"
    succeed("evaluate.py", "--checkpoint", run, "--script", mine, "--episodes", 1, "--json", score)
    own_score = json.loads((run / "result.json").read_text())["random"]
    assert json.loads(score.read_text()).items() >= own_score.items()


def test_the_contrastive_loss_pairs_views_and_trains_its_own_weights(mine, tmp_path, monkeypatch):
    script = evaluate.import_script(mine)
    by_state = torch.eye(2).repeat_interleave(2, dim=0)
    together, apart = torch.tensor([[0], [0], [1], [1]]), torch.tensor([[0], [1], [0], [1]])
    assert script.contrastive_loss(by_state, together) == pytest.approx(0, abs=1e-3)
    assert script.contrastive_loss(by_state, apart) == pytest.approx(10, abs=1e-3)

    heads = []
    forward = script.Distillation.forward

    def noting_forward(distillation, batch):
        heads.append(distillation.head[0].weight.detach().clone())
        return forward(distillation, batch)

    monkeypatch.setattr(script.Distillation, "forward", noting_forward)
    monkeypatch.chdir(tmp_path)
    script.train(script.parse_flags(SMALLEST["distill_student.py"]))
    assert not torch.equal(heads[0], heads[-1])


def test_a_copy_can_have_flags_that_are_paths_and_tuples(tmp_path):
    own_flags = '    notes: Path = Path("a.txt")\n    sizes: tuple[int, int] = (1, 2)\n'
    text = (ROOT / "distill_student.py").read_text()
    (tmp_path / "mine.py").write_text(text.replace("class Args:\n", f"class Args:\n{own_flags}"))
    script = evaluate.import_script(tmp_path / "mine.py")

    flags = [*SMALLEST["distill_student.py"], "--run-dir", str(tmp_path), "--sizes", "3", "4"]
    script.train(script.parse_flags(flags))
    assert checkpoint(tmp_path)["args"]["notes"] == "a.txt"
    resumed = script.parse_flags([*flags, "--resume"])
    assert (resumed.notes.name, resumed.sizes) == ("a.txt", (3, 4))

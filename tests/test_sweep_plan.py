"""A sweep's plan: its flags, its scripts, and the inputs to which each run belongs."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import sweep
import sweep_flags
import sweep_plan
from fakes.commands import ROOT

from evaluate import InputError

STUDENT = (ROOT / "distill_student.py").read_text()
OWN_FLAGS = """    contrast: float = 0.0
    window: tuple[int, int] = (0, 1)
    prior: str | None = None
    ratio: complex = 1j
    feat_weight: float"""
STATE = [0] * 15 + [1]


def plan(line):
    args, grid = sweep.read_command_line(shlex.split(line))
    return sweep_plan.plan(args.trainer, grid, args.out, args.train_teachers)


def folder(line):
    return plan(line)[-1].folder


def write_recording(path, action=0):
    take = {"format_version": 1, "scene_version": 1, "task": "cube", "states": [STATE] * 2}
    Path(path).write_text(json.dumps(take | {"actions": [[action] * 5], "rewards": [100]}) + "\n")


def copy_shipped(name, path):
    shutil.copyfile(ROOT / f"checkpoints/{name}.pt", path)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    path = tmp_path_factory.mktemp("elsewhere") / "mine.py"
    path.write_text(STUDENT.replace("    feat_weight: float", OWN_FLAGS, 1))
    return path


def test_a_grid_is_every_combination_once():
    jobs = plan("teacher --seed=1 2 2 --joint_state true False --no-cuda --paper")
    combinations = [(job.args.seed, job.args.joint_state) for job in jobs]
    assert combinations == [(1, True), (1, False), (2, True), (2, False)]
    others = {(job.args.cuda, job.args.n_step, job.args.threads, job.cores) for job in jobs}
    assert others == {(False, 1, 1, 2)}


def test_each_student_follows_its_own_teacher():
    grid = "--feat-loss mse sim --seed 1 2 --task mug --teacher-cams 2 --teachers.num-demos 7"
    jobs = plan(f"student --train-teachers {grid}")
    assert [job.role for job in jobs] == ["teacher", "student", "student"] * 2
    for teacher, *students in (jobs[:3], jobs[3:]):
        assert (teacher.args.task, teacher.args.cams, teacher.args.num_demos) == ("mug", 2, 7)
        followed = {(job.teacher.folder, job.args.seed) for job in students}
        assert followed == {(teacher.folder, teacher.args.seed)}
    assert [job.label for job in jobs[:3]] == [job.label for job in jobs[3:]]
    assert folder("teacher --task mug --cams 2 --num-demos 7") == jobs[0].folder


def test_flags_decide_the_folder(monkeypatch):
    default = folder("teacher")
    assert default == folder("teacher --cams 3") != folder("teacher --gamma 0.5")
    trained = "student --train-teachers"
    assert folder(trained) != folder(f"{trained} --teachers.gamma 0.5")
    monkeypatch.setattr(sweep_plan, "buffer_digest", lambda: "an edit in csrc")
    assert folder("teacher") != default


def write_script(path, version):
    Path(path).write_text(STUDENT + "# an edit\n" * version)


INPUTS = {
    "student --script": write_script,
    "student --teacher": lambda path, version: copy_shipped(f"teacher-cube-{version + 1}cam", path),
    "student --init": lambda path, version: copy_shipped(
        "student-cube" + "-robust" * version, path
    ),
    "teacher --demos": write_recording,
}


@pytest.mark.parametrize("line", INPUTS)
def test_a_run_belongs_to_a_files_content_and_not_to_its_path(line, tmp_path):
    write = INPUTS[line]
    write("input.py", 0)
    planned = Path("input.py").read_bytes()
    (job,) = plan(f"{line} input.py")
    Path("other").mkdir()
    shutil.copy("input.py", "other/name.py")
    (same,) = plan(f"{line} ~/input.py other/name.py --out ~/there")
    assert same.folder == tmp_path / "there" / job.folder.name
    assert "other/name.py" in same.duplicates[0]
    assert not Path("runs").exists() and not Path("there").exists()

    write("input.py", 1)
    assert folder(f"{line} input.py") != job.folder
    job.prepare()
    command = job.command()[-1]
    (copy,) = [
        file for file in Path("runs/sweep/inputs").glob("*.*") if file.read_bytes() == planned
    ]
    assert str(copy.absolute()) in command and "input.py" not in command

    copy.chmod(0o644)
    copy.write_text("my edit")
    with pytest.raises(InputError, match="has been changed"):
        job.prepare()
    assert copy.read_text() == "my edit"


def test_a_shipped_name_and_a_copy_of_its_file_are_one_run():
    copy_shipped("teacher-cube-3cam", "copy.pt")
    spellings = ("", "--teacher-cams 3", "--teacher teacher-cube-3cam", "--teacher copy.pt")
    assert len({folder(f"student {spelling}") for spelling in spellings}) == 1


def test_a_file_replaced_during_planning_gives_every_seed_its_first_content():
    planner = sweep_plan.Planner(Path("out"))
    recipes = set()
    for seed in (1, 2):
        copy_shipped(f"teacher-cube-{seed}cam", "teacher.pt")
        write_script("copy.py", seed)
        point = {"seed": str(seed), "teacher": "teacher.pt", "script": "copy.py"}
        recipes.add(planner.job("student", point).recipe)
    assert len(recipes) == 1


def test_a_copys_own_flags_go_only_to_it(mine):
    flags = "--contrast 0.1 1 --window -1 2 --seed 1 2"
    jobs = plan(f"student --script distill_student.py {mine} {flags}")
    assert [getattr(job.args, "contrast", None) for job in jobs] == [None, None, 0.1, 0.1, 1, 1]
    assert jobs[0].folder == folder("student")
    assert jobs[0].label == jobs[1].label == "student, script distill_student.py"
    assert jobs[2].label == f"student, script {mine}, contrast 0.1, window -1 2"
    assert len({job.inputs["teacher"] for job in jobs}) == 1
    windows = [job.args.window for job in plan(f"student --script {mine} --window 1 2 3 4")]
    assert windows == [(1, 2), (3, 4)]


def test_a_file_named_by_a_copys_own_flag_is_an_input_too(mine):
    Path("prior.txt").write_text("first")
    (job,) = plan(f"student --script {mine} --prior prior.txt")
    Path("prior.txt").write_text("second")
    assert folder(f"student --script {mine} --prior prior.txt") != job.folder
    job.prepare()
    assert job.inputs["prior"].path_in(job.out).read_text() == "first"


def test_two_recipes_never_share_a_label():
    names = ["a b", "a  b", "a\nb", "a\\nb"]
    for index, name in enumerate(names):
        write_recording(name, action=index / 4)
    labels = [job.label for job in plan(f"teacher --seed 1 2 --demos {shlex.join(names)}")]
    assert labels[:4] == labels[4:] and len(set(labels)) == 4
    assert all(label.isprintable() for label in labels)


def assert_refused(line, message):
    with pytest.raises(InputError, match=message) as caught:
        plan(line)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--seed 1", "name the trainer first"),
        ("teacher 3", "follows no flag"),
        ("teacher --cams 3 4", "--cams takes 1 or 2 or 3, not '4'"),
        ("teacher --seed 1.5", "--seed takes a whole number, not '1.5'"),
        ("teacher --seed", "needs a value"),
        ("teacher --gamma 0.5 2", "--gamma must be"),
        ("teacher --feat-loss mse", "--feat-loss is a flag of neither"),
        ("teacher --paper yes", "true or false"),
        ("teacher --no-cuda false", "takes no value"),
        ("teacher --seed 1 --seed 2", "given twice"),
        ("teacher --cuda --no-cuda", "with and without"),
        ("teacher --run-dir x", "not yours to set"),
        ("teacher --tensorboard true false", "changes no result"),
        ("teacher --fusion cross-view --cams 2 3", "needs --cams 2"),
        ("teacher --demos nowhere", "No such file"),
        ("teacher --train-teachers", "sweep of students"),
        ("teacher --cores many", "--cores takes a whole number"),
        ("teacher --memory-gb nan", "--memory-gb must be"),
        ("teacher --out a b", "takes one value"),
        ("teacher --out=", "is empty"),
        ("teacher --slurm --slurm-options gpu", "NAME=VALUE"),
        ("teacher --slurm --slurm-options time=1 time=2", "twice"),
        ("teacher --slurm-options time=1", "no effect without --slurm"),
        ("teacher --slurm --memory-gb 5", "no effect with --slurm"),
        ("teacher --slurm --cores 999", "no effect with --slurm"),
        ("teacher --script distill_student.py", "not a copy of teacher_sac.py"),
        ("student --script teacher_sac.py", "not a copy of distill_student.py"),
        ("student --script nowhere.py", "not a Python script"),
        ("student --script", "needs a value"),
        ("student --width wide", "a whole number or None"),
        ("student --feat-loss none --feat-weight 1 2", "has no effect.*feat-weight 2"),
        ("student --teacher nowhere", "no checkpoint at nowhere"),
        ("student --teacher student-cube", "not a teacher"),
        ("student --task cube --init student-mug", "needs a student of the cube"),
        ("student --teachers.gamma 0.5", "needs --train-teachers"),
        ("student --train-teachers --teachers.seed 2", "follow their students"),
        ("student --train-teachers --teacher x", "exclude each other"),
    ],
)
def test_bad_flags_are_refused_in_one_line(line, message):
    assert_refused(line, message)


def test_a_copys_own_flags_are_checked_too(mine, capsys):
    assert_refused(f"student --script {mine} --window 1 2 3", "takes 2 words")
    assert_refused(f"student --script {mine} --window 1 x", "a whole number, not 'x'")
    assert_refused(f"student --script {mine} --ratio x", "mine.py cannot read .*--ratio=x")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def train(", "def train((", "SyntaxError"),
        ("import copy\n", "import copy, absent_package\n", "No module named 'absent_package'"),
        ("import copy\n", "import copy, teacher_sac\n", "must stand alone"),
        ("import copy\n", "import copy\nraise SystemExit('no\\nGPU')\n", "SystemExit: no GPU"),
        ('if __name__ == "__main__":', "if True:", "has no `if __name__"),
        ("    check_run_flags(args)\n", "    typo(args)\n", "is broken: NameError"),
    ],
)
def test_a_broken_script_is_refused_in_one_line(old, new, message):
    assert old in STUDENT
    Path("broken.py").write_text(STUDENT.replace(old, new, 1))
    assert_refused("student --script distill_student.py broken.py", message)


def test_flags_in_one_string_are_read_as_a_shell_would():
    planner = sweep_plan.Planner(Path("out"))
    line = "--width=8 --no-cuda --joint_state --demos 'my takes.jsonl'"
    point = planner.point("teacher", sweep_flags.read_line(line))
    assert point == {
        "width": "8",
        "cuda": "false",
        "joint-state": "true",
        "demos": "my takes.jsonl",
    }
    with pytest.raises(InputError, match="--seed takes one value"):
        planner.point("teacher", sweep_flags.read_line("--seed 1 2"))
    with pytest.raises(InputError, match="cannot read"):
        sweep_flags.read_line("--demos 'open")


def test_a_label_says_when_default_budgets_differ(tmp_path):
    jobs = sweep_plan.plan("teacher", {"cams": ["1", "3"]}, tmp_path)
    labels = ["teacher, cams 1, 28000 steps", "teacher, cams 3, 8000 steps"]
    assert [job.label for job in jobs] == labels

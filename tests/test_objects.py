"""Objects as folders of data, and tools/add_object.py, which makes one from a mesh."""

import json
import shutil
from pathlib import Path

import add_object
import numpy as np
import object_mesh
import pytest
import trimesh
from fakes.checkpoints import save_policy
from fakes.commands import ROOT, refusal, succeed
from fakes.training import parse, train_tiny
from sweep_plan import plan

import distill_student
import evaluate
import teacher_sac
from evaluate import InputError

QUADS = """# Exported by W\xfcrfel 3D
mtllib missing.mtl
usemtl gone
v 0 0 0\nv 40 0 0\nv 40 30 0\nv 0 30 0\nv 0 0 60\nv 40 0 60\nv 40 30 60\nv 0 30 60
f 4 3 2 1\nf 5 6 7 8\nf 1 2 6 5\nf 2 3 7 6\nf 3 4 8 7\nf 4 1 5 8
""".replace("\n", "\r\n").encode("latin-1")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_cube(name, **changes):
    folder = Path("objects", name)
    folder.mkdir(parents=True, exist_ok=True)
    cube = json.loads((ROOT / "objects/cube/object.json").read_text())
    (folder / "object.json").write_text(json.dumps(cube | changes))
    return folder


def test_the_shipped_objects_are_those_that_the_released_checkpoints_were_trained_on():
    for name, digest in evaluate.VERSION_1_OBJECTS.items():
        assert evaluate.read_object(name).digest == digest


def test_the_digest_follows_what_a_policy_can_see_or_feel_and_nothing_else():
    cube = evaluate.read_object("cube").digest
    copy_cube("box", about="renamed", grasp={"position": [0, 0, 0.01], "yaw": 1, "symmetry": 1})
    assert evaluate.read_object("box").digest == cube
    for change in ({"mass": 0.2}, {"colour": [0, 0, 1]}, {"looks": {"box": [0.02] * 3}}):
        copy_cube("box", **change)
        assert evaluate.read_object("box").digest != cube


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mass": "heavy"}, '"mass" must be a number'),
        ({"mass": float("nan")}, '"mass" must be a number'),
        ({"colour": [1, 0]}, '"colour" must be three numbers'),
        ({"grasp": {}}, "lacks the key 'position'"),
        ({"format_version": 2}, "format_version 2"),
        ({"looks": {"mesh": "../other.obj"}}, "must be an .obj file in"),
        ({"looks": {"mesh": "gone.obj"}}, "No such file"),
        ({"collision": {"mesh": "cut.obj"}}, "cut.obj is damaged"),
    ],
)
def test_a_damaged_object_is_refused_by_its_cause(change, cause):
    (copy_cube("box", **change) / "cut.obj").write_text("v 0 0 0\nf 1 2 3\n")
    with pytest.raises(InputError, match=cause):
        evaluate.LiftEnv("box")


def test_an_unknown_task_lists_the_known_ones():
    copy_cube("box")
    with pytest.raises(teacher_sac.InputError, match=r"\(box, cube, mug\), not 'duck'"):
        parse(teacher_sac, "--task", "duck")
    with pytest.raises(distill_student.InputError, match="no teacher is shipped for the box"):
        train_tiny(distill_student, "--task", "box")


def test_a_policy_is_not_scored_or_distilled_unawares_on_a_changed_object(capsys):
    copy_cube("cube", mass=0.5)  # which hides the shipped one
    with pytest.raises(InputError, match="has changed since this student was trained"):
        evaluate.main(evaluate.Args(episodes=1))
    with pytest.raises(InputError, match="has changed since"):
        evaluate.play("student-cube", evaluate.Trial(0, 0, "fixed"))
    with pytest.raises(distill_student.InputError, match="has changed since this teacher"):
        train_tiny(distill_student)
    with pytest.raises(teacher_sac.InputError, match="has changed since this take"):
        teacher_sac.read_takes(ROOT / "tests/released/recording.jsonl", "cube")
    evaluate.main(evaluate.Args(episodes=1, changed_object=True, stop_at_lift=True))
    assert "1 trials" in capsys.readouterr().out


def test_a_checkpoint_that_does_not_know_its_object_is_not_trusted():
    copy_cube("box")
    with pytest.raises(InputError, match="may have changed"):
        evaluate.main(evaluate.Args((str(save_policy(Path("old.pt"), task="box")),)))


def test_a_sweeps_run_keeps_the_object_that_it_was_planned_with(monkeypatch):
    copy_cube("box")
    (job,) = plan("teacher", {"task": ["box"]}, Path("out"))
    copy_cube("box", mass=0.5)
    (other,) = plan("teacher", {"task": ["box"]}, Path("out"))
    assert other.folder != job.folder
    job.prepare()
    home = job.object.home_in(job.out)
    assert f"export {evaluate.OBJECTS_VARIABLE}={home};" in job.command()[-1]
    monkeypatch.setenv(evaluate.OBJECTS_VARIABLE, str(home))
    assert evaluate.read_object("box").mass == 0.1


def test_a_mesh_becomes_a_task_for_both_trainers():
    Path("my meshes").mkdir()
    Path("my meshes/a block.OBJ").write_bytes(QUADS)
    flags = ("my meshes/a block.OBJ", "--name", "block", "--size", 0.06, "--colour", 0, 0, 0.8)
    output = succeed("tools/add_object.py", *flags)
    assert int(output.split("lifts it in ")[1].split()[0]) >= 90
    assert Path("objects/block/preview.png").exists()
    assert "exists" in refusal("tools/add_object.py", *flags)

    with evaluate.LiftEnv("block", cams=1) as env:
        obs, _ = env.reset(seed=0)
        start = env.object_pose()
        for _ in range(10):
            env.step(np.array([0, 0, 0, 0, 1]))
        np.testing.assert_allclose(env.object_pose(), start, atol=1e-3)  # it was at rest
    red, _, blue = obs["images"][0].reshape(-1, 3).T.astype(int)
    assert (blue > red + 80).sum() > 10

    teacher = train_tiny(teacher_sac, "--task", "block", "--cams", 1, "--run-dir", "teacher")
    teacher_sac.save_policy(
        teacher, teacher_sac.RunFolder(parse(teacher_sac, "--run-dir", "."), "")
    )
    student = train_tiny(
        distill_student, "--task", "block", "--teacher", "policy.pt", "--domain-rand"
    )
    assert student.spec.object_digest == evaluate.read_object("block").digest
    shutil.rmtree("objects")
    assert evaluate.load_policy("policy.pt").spec.task == "block"  # a real arm needs no object


@pytest.mark.parametrize("file", ["can.stl", "can.glb", "can.obj"])
def test_a_can_stands_up_whatever_its_format_unit_and_up_axis(file, monkeypatch):
    can = trimesh.creation.cylinder(radius=25, height=80)
    if file != "can.stl":
        can.apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, (1, 0, 0)))
    can.apply_translation((500, 0, -90))
    can.export(file)
    monkeypatch.setattr("object_grasp.ROUNDS", ((1, 1),))
    monkeypatch.setattr(add_object, "REPORTED_TRIES", 4)
    spec, rest, _ = add_object.make_object(add_object.Args(Path(file), "can", size=0.08))
    assert rest.up == ("z" if file == "can.stl" else "y")
    assert spec.rest_height == pytest.approx(0.04, abs=0.002)


@pytest.mark.slow
def test_a_hollow_mesh_stays_hollow(monkeypatch):
    monkeypatch.setitem(object_mesh.DECOMPOSITION, "resolution", 10_000)
    ring = trimesh.creation.annulus(r_min=0.03, r_max=0.04, height=0.02)
    for part in object_mesh.convex_parts(ring):
        assert ((part.triangles_center * part.face_normals).sum(axis=1) < 0).any()  # 0 is outside


@pytest.mark.parametrize(
    ("mesh", "size", "cause"),
    [
        (trimesh.creation.box((1, 1, 1)), 0.12, "holds 0.1 kg in only"),
        (trimesh.creation.box((1, 1, 0.05)), 0.1, "too flat"),
        (trimesh.creation.box((1, 1, 1)), 0.25, "tall"),
    ],
)
def test_what_the_hand_cannot_lift_is_refused_and_nothing_is_written(
    mesh, size, cause, monkeypatch
):
    monkeypatch.setattr("object_grasp.ROUNDS", ((2, 1),))
    monkeypatch.setattr(add_object, "REPORTED_TRIES", 6)
    mesh.export("thing.stl")
    with pytest.raises(InputError, match=f"cannot lift thing.stl.*{cause}"):
        add_object.main(add_object.Args(Path("thing.stl"), "thing", size))
    assert not Path("objects").exists()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("a.stl", trimesh.creation.icosphere().export(file_type="stl")[:900], "damaged"),
        ("a.glb", trimesh.creation.icosphere().export(file_type="glb")[:900], "damaged"),
        ("a.obj", b"", "damaged"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n", "damaged"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 nan 0\nf 1 2 3\n", "damaged"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "flat"),
        ("a.fbx", b"", "not an OBJ, STL or GLB"),
    ],
    ids=range(7),
)
def test_a_damaged_mesh_is_refused(file, content, cause):
    Path(file).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        object_mesh.read_mesh(Path(file), size=0.05)


def test_a_mesh_past_the_limits_is_refused(monkeypatch):
    trimesh.creation.icosphere().export("ball.stl")
    monkeypatch.setattr(object_mesh, "MAX_FACES", 1000)
    with pytest.raises(InputError, match="1280 faces, and the limit is 1000"):
        object_mesh.read_mesh(Path("ball.stl"), size=0.05)


@pytest.mark.parametrize("name", ["../up", "a b", "", "cube"])
def test_a_name_that_cannot_be_a_task_is_refused(name):
    with pytest.raises(InputError, match="--name"):
        add_object.main(add_object.Args(Path("a.obj"), name, 0.05))

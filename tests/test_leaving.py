"""A policy and the env in other programs: ONNX, gymnasium and Stable-Baselines3."""

import json
import re
import subprocess
import sys

import export_onnx
import gymnasium as gym
import numpy as np
import pytest
from fakes.checkpoints import save_policy
from fakes.commands import ROOT, succeed

import evaluate

ON_THE_ROBOT = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
recorded = numpy.load("inputs.npz")
(action,) = session.run(None, {needed.name: recorded[needed.name] for needed in session.get_inputs()})
assert not {"torch", "pybullet"} & set(sys.modules)
metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
print(json.dumps(metadata | {"actions": action.tolist()}))
"""


@pytest.mark.parametrize("joint_state", [False, True])
def test_an_exported_policy_acts_alike_without_torch(joint_state, tmp_path):
    checkpoint = save_policy(tmp_path / "a.pt", joint_state=True) if joint_state else "student-cube"
    out = tmp_path / "policy.onnx"
    succeed("tools/export_onnx.py", "--checkpoint", checkpoint, "--out", out)
    assert str(ROOT).encode() not in out.read_bytes()

    policy = evaluate.load_policy(checkpoint)
    with evaluate.LiftEnv("cube", cams=1) as env:
        steps = list(evaluate.trial_steps(env, policy, evaluate.Trial(0, 0, "random", True)))[:7]
    inputs = {key: np.stack([obs[key] for obs, _ in steps]) for key in ("images", "joints")}
    np.savez(tmp_path / "inputs.npz", **inputs)
    answer = json.loads(subprocess.check_output([sys.executable, "-c", ON_THE_ROBOT], cwd=tmp_path))
    np.testing.assert_allclose(answer["actions"], policy.act(**inputs), atol=1e-4)
    assert answer["action_scale"] == [0.03, 0.03, 0.03, 0.2]
    assert answer["workspace_low"][:3] == [0.3, -0.25, 0.012]
    assert answer["camera_range"]["azimuth"] == [-60, 60]

    with pytest.raises(evaluate.InputError, match="exists"):
        export_onnx.main(export_onnx.Args(out=out))


def test_the_registered_env_stacks_its_cameras_as_channels():
    with gym.make("viewdistill:viewdistill/Lift-v0", cams=2, joint_state=True) as env:
        obs, _ = env.reset(seed=3)
    with evaluate.LiftEnv(cams=2) as plain:
        expected, _ = plain.reset(seed=3)
    assert env.observation_space.contains(obs)
    np.testing.assert_array_equal(obs["images"][..., 3:], expected["images"][1])


def test_the_manuals_stable_baselines3_example_trains_a_cnn():
    page = (ROOT / "docs/other_programs.md").read_text()
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "SAC" in code]
    names = {}
    exec(example.replace("10_000", "104").replace("batch_size=32", "batch_size=2"), names)
    assert names["model"].actor.features_extractor.cnn[0].in_channels == 9
    assert names["model"]._n_updates > 0

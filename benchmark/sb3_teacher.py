"""The peer in training_speed.py: Stable-Baselines3's SAC on our env, with our demonstrations.

It gets each of our settings that it has an option for: short episodes, the discount, n-step
returns, the reward's scale, the temperature, the batch size and the update ratio.
"""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import teacher_sac as ours

EVALUATIONS = 5
TRIALS = 100
STEPS_BETWEEN_CLOCK_CHECKS = 200


def make_env(args: ours.Args) -> gym.Env:
    """The three cameras as nine channels, which is how its CNN policy takes them."""

    def stack_channels(obs: ours.Observation) -> np.ndarray:
        return np.concatenate(obs["images"].transpose(0, 3, 1, 2))

    space = gym.spaces.Box(0, 255, (3 * args.cams, ours.IMAGE_SIZE, ours.IMAGE_SIZE), np.uint8)
    env: gym.Env = gym.wrappers.TransformObservation(ours.TeacherEnv(args), stack_channels, space)
    scale = (1 - args.gamma) / ours.LIFT_REWARD
    return gym.wrappers.TransformReward(env, lambda reward: scale * float(reward))


def success_rate(model: SAC, env: gym.Env, target: float) -> float:
    """Over our own tuning trials, or those played until the target is out of reach."""
    lifts: list[bool] = []
    while len(lifts) < TRIALS and (TRIALS - lifts.count(False)) / TRIALS >= target:
        trial = ours.Trial(ours.TUNING_SEED, len(lifts), "fixed")
        obs, _ = env.reset(seed=trial.env_seed)
        over = False
        while not over:
            action, _ = model.predict(obs, deterministic=True)
            obs, reward, _, over, _ = env.step(action)
        lifts.append(float(reward) > 0)
    return float(np.mean(lifts))


def main(run_dir: Path, seed: int = 1, seconds: float = 600, target: float = 0.9) -> None:
    """Train Stable-Baselines3's SAC on the cube.

    Args:
        run_dir: the folder for metrics.jsonl
        seed: for the demonstrations and the training
        seconds: how long to train, apart from evaluations
        target: an evaluation ends once this success rate is out of reach
    """
    launched = time.monotonic()
    ours.require(seconds > 0, "--seconds must be above 0")
    ours.require(0 < target <= 1, "--target must be above 0 and at most 1")
    run_dir = ours.user_path(run_dir)
    holds_a_run = any((run_dir / name).exists() for name in ours.RUN_FILES)
    ours.require(not holds_a_run, f"{run_dir} holds a run; name another folder")
    run_dir.mkdir(parents=True, exist_ok=True)

    args = ours.Args(seed=seed)
    env = make_env(args)
    model = SAC(
        "CnnPolicy",
        env,
        buffer_size=args.buffer_size,
        learning_starts=0,
        batch_size=args.batch_size,
        tau=ours.TAU,
        gamma=args.gamma,
        train_freq=args.train_frequency,
        n_steps=args.n_step,
        ent_coef=f"auto_{ours.START_TEMPERATURE}",
        target_entropy=ours.TARGET_ENTROPY,
        seed=seed,
    )
    model.set_logger(Logger(None, []))
    assert model.replay_buffer is not None
    for take in ours.scripted_takes(args):
        obs, _ = env.reset(seed=take["seed"])  # the same start and actions give the same episode
        for action in np.array(take["actions"]):
            next_obs, reward, _, over, _ = env.step(action)
            info = {"TimeLimit.truncated": over}
            model.replay_buffer.add(
                obs[None],
                next_obs[None],
                action[None],
                np.array([reward]),
                np.array([over]),
                [info],
            )
            obs = next_obs
    model.train(args.warmup_updates, args.batch_size)

    eval_env = make_env(ours.Args(episode_steps=ours.EPISODE_STEPS, lifted_steps=1))
    eval_seconds = 0.0
    for evaluation in range(1, EVALUATIONS + 1):
        while time.monotonic() - launched - eval_seconds < seconds * evaluation / EVALUATIONS:
            model.learn(STEPS_BETWEEN_CLOCK_CHECKS, reset_num_timesteps=False)
        started = time.monotonic()
        rate = success_rate(model, eval_env, target)
        eval_seconds += time.monotonic() - started
        row = {"step": model.num_timesteps, "eval/success_rate": rate, "eval/seconds": eval_seconds}
        with (run_dir / "metrics.jsonl").open("a") as log:
            print(json.dumps(row), file=log)


if __name__ == "__main__":
    ours.run_script(lambda: tyro.cli(main))

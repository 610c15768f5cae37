"""The peer in training_speed.py: Stable-Baselines3's SAC on our env, with our demonstrations.

It gets each of our settings that it has an option for: short episodes, the discount, n-step
returns, the reward's scale, the temperature, the batch size and the update ratio.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import teacher_sac as ours
from evaluate import SCORE_TRIALS, make_gym_env


def make_env(args: ours.Args) -> gym.Env:
    """The three cameras as nine channels, which is how its CNN policy takes them."""
    env = make_gym_env(max_steps=args.episode_steps, max_lifted_steps=args.lifted_steps)
    scale = (1 - args.gamma) / ours.LIFT_REWARD
    return gym.wrappers.TransformReward(env, lambda reward: scale * float(reward))


def evaluation_steps(total_timesteps: int, evals: int) -> Iterator[tuple[int, int]]:
    """Our teacher's, each with its first trial. Past its end, they keep its last interval."""
    steps = ours.evaluation_steps(total_timesteps, evals)
    for index, step in enumerate(steps):
        yield step, SCORE_TRIALS * (evals - index)
    interval = steps[-1] - steps[-2]
    for step in itertools.count(steps[-1] + interval, interval):
        yield step, 0


def success_rate(model: SAC, env: gym.Env, first_trial: int, target: float) -> float:
    """Over our own tuning trials, or those played until the target is out of reach."""
    lifts: list[bool] = []
    while (
        len(lifts) < SCORE_TRIALS and (SCORE_TRIALS - lifts.count(False)) / SCORE_TRIALS >= target
    ):
        trial = ours.Trial(ours.TUNING_SEED, first_trial + len(lifts), "fixed")
        obs, _ = env.reset(seed=trial.env_seed)
        over = False
        while not over:
            action, _ = model.predict(obs, deterministic=True)
            obs, reward, _, over, _ = env.step(action)
        lifts.append(float(reward) > 0)
    return float(np.mean(lifts))


def main(
    run_dir: Path,
    seed: int = 1,
    seconds: float = 600,
    target: float = 0.9,
    total_timesteps: int = ours.Args.total_timesteps,
    evals: int = 12,
) -> None:
    """Train Stable-Baselines3's SAC on the cube.

    Args:
        run_dir: the folder for metrics.jsonl
        seed: for the demonstrations and the training
        seconds: how long to train, apart from evaluations
        target: an evaluation ends once this success rate is out of reach
        total_timesteps: of the run of teacher_sac.py whose evaluations these follow
        evals: of that run
    """
    launched = time.monotonic()
    ours.require(seconds > 0, "--seconds must be above 0")
    ours.require(0 < target <= 1, "--target must be above 0 and at most 1")
    ours.require(1 <= evals <= total_timesteps, "--evals must be from 1 to --total-timesteps")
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
                obs.transpose(2, 0, 1)[None],  # it stores channels first
                next_obs.transpose(2, 0, 1)[None],
                action[None],
                np.array([reward]),
                np.array([over]),
                [info],
            )
            obs = next_obs
    model.train(args.warmup_updates, args.batch_size)

    eval_env = make_env(ours.Args(episode_steps=ours.EPISODE_STEPS, lifted_steps=1))
    eval_seconds = 0.0
    rate = 0.0
    for step, first_trial in evaluation_steps(total_timesteps, evals):
        out_of_time = time.monotonic() - launched - eval_seconds > seconds
        if out_of_time and rate < target:  # one that has just got there may confirm it
            return
        if step > model.num_timesteps:
            model.learn(step - model.num_timesteps, reset_num_timesteps=False)
        started = time.monotonic()
        rate = success_rate(model, eval_env, first_trial, target)
        eval_seconds += time.monotonic() - started
        row = {"step": model.num_timesteps, "eval/success_rate": rate, "eval/seconds": eval_seconds}
        with (run_dir / "metrics.jsonl").open("a") as log:
            print(json.dumps(row), file=log)
        if out_of_time:
            return


if __name__ == "__main__":
    ours.run_script(lambda: tyro.cli(main))

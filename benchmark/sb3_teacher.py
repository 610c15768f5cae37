"""The peer in training_speed.py: Stable-Baselines3's SAC on our env, with our demonstrations.

It gets each of our settings that it has an option for: short episodes, the discount, n-step returns, the
reward's scale, the temperature, the batch size and the update ratio.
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


def make_env(gamma: float, max_steps: int, max_lifted_steps: int) -> gym.Env:
    """The three cameras as nine channels, which is how its CNN policy takes them."""
    env: gym.Env = ours.LiftEnv(max_steps=max_steps, max_lifted_steps=max_lifted_steps)
    space = gym.spaces.Box(0, 255, (9, 84, 84), np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda obs: np.concatenate(obs["images"].transpose(0, 3, 1, 2)), space)
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) * (1 - gamma) / 100)


def success_rate(model: SAC, env: gym.Env) -> float:
    """Over 100 trials, or those played until 90% is out of reach."""
    lifts: list[bool] = []
    while len(lifts) < 100 and lifts.count(False) <= 10:
        obs, _ = env.reset(seed=ours.FIRST_TRIAL_SEED + len(lifts))
        over = False
        while not over:
            obs, reward, _, over, _ = env.step(model.predict(obs, deterministic=True)[0])
        lifts.append(float(reward) > 0)
    return float(np.mean(lifts))


def main(run_dir: Path, seed: int = 1, seconds: float = 600) -> None:
    args = ours.Args(seed=seed)
    env = make_env(args.gamma, args.episode_steps, args.lifted_steps)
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
        ent_coef="auto_0.003",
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
                obs[None], next_obs[None], action[None], np.array([reward]), np.array([over]), [info]
            )
            obs = next_obs
    model.train(args.warmup_updates, args.batch_size)

    eval_env, eval_seconds = make_env(args.gamma, ours.EPISODE_STEPS, 1), 0.0
    for evaluation in range(1, EVALUATIONS + 1):
        while time.monotonic() - ours.LAUNCHED - eval_seconds < seconds * evaluation / EVALUATIONS:
            model.learn(200, reset_num_timesteps=False)
        started = time.monotonic()
        row = {"step": model.num_timesteps, "eval/success_rate": success_rate(model, eval_env)}
        eval_seconds += time.monotonic() - started
        with (run_dir / "metrics.jsonl").open("a") as log:
            print(json.dumps(row | {"eval/seconds": eval_seconds}), file=log)


if __name__ == "__main__":
    tyro.cli(main)

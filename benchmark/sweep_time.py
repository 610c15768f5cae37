"""How long a run will take, from timing its parts on this machine for a moment."""

import functools
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_plan import Job, read_metrics

import distill_student
import teacher_sac
from evaluate import ACTION_SIZE, EPISODE_STEPS, PROCESS_START, become_worker

TRAINERS: dict[str, Any] = {"teacher": teacher_sac, "student": distill_student}
SHAPE_FLAGS = (  # those that decide what one step or one update costs
    *("task", "cams", "teacher_cams", "width", "layout", "image_size", "batch_size"),
    *("views", "approach_share", "domain_rand"),
)
TIMED_SECONDS = 0.15  # for each part
START_SECONDS = 5  # to import, to start the simulators, and to draw the pictures at the end
WAITING_FACTOR = 1.25  # the update and the simulators do not overlap perfectly
STEPS_TO_LIFT = 20  # in a demonstration
CURVE_TRIAL_STEPS = 50  # on average; such a trial ends at its lift


class Costs(NamedTuple):
    """In seconds."""

    update: float
    env_step: float
    trial_step: float


def seconds_left(job: Job) -> float:
    if job.finished:
        return 0
    args = job.args
    shape = tuple((name, getattr(args, name)) for name in SHAPE_FLAGS if hasattr(args, name))
    costs = measure_costs(job.role, shape)

    steps_done = max((row["step"] for row in read_metrics(job.folder)), default=0)
    share_left = max(1 - steps_done / args.total_timesteps, 0)
    simulator_cores = job.cores - args.threads
    step = max(costs.update / args.train_frequency, costs.env_step / simulator_cores)
    training = WAITING_FACTOR * step * args.total_timesteps

    trainer = TRAINERS[job.role]
    curve_trials = (args.evals + 1) * trainer.curve_trials(args) if args.evals else 0
    final_trials = trainer.trial_count(args, trainer.SCORE_TRIALS) + trainer.side_trials(args)
    trial_step = costs.trial_step / job.cores
    curve = curve_trials * CURVE_TRIAL_STEPS * trial_step
    scoring = final_trials * EPISODE_STEPS * trial_step

    start = 0.0 if steps_done else START_SECONDS
    if job.role == "teacher" and not steps_done:
        demonstrations = (args.num_demos or trainer.SCRIPTED_DEMOS) * STEPS_TO_LIFT
        start += demonstrations * costs.env_step + args.warmup_updates * costs.update
    return start + share_left * (training + curve) + scoring


@functools.cache
def measure_costs(role: str, shape: tuple[tuple[str, Any], ...]) -> Costs:
    """The update and the simulator run side by side, as in training, where they slow each other."""
    trainer = TRAINERS[role]
    known = {field.name for field in fields(trainer.Args)}
    args = trainer.Args(**{name: value for name, value in shape if name in known})
    context = multiprocessing.get_context(PROCESS_START)
    with ProcessPoolExecutor(2, context, initializer=become_worker) as pool:
        network = pool.submit(time_network, role, args)
        simulator = pool.submit(time_simulator, role, args)
        update, one_action = network.result()
        env_step, plain_step = simulator.result()
    return Costs(update, env_step, trial_step=plain_step + one_action)


def spec_of(role: str, args: Any) -> Any:
    if role == "teacher":
        return teacher_sac.PolicySpec(role, args.task, args.cams, args.width)
    width = args.width or teacher_sac.Args.width
    return teacher_sac.PolicySpec(role, args.task, 1, width, args.image_size, layout=args.layout)


def time_network(role: str, args: Any) -> tuple[float, float]:
    """An update, and one action."""
    spec = spec_of(role, args)
    size = spec.image_size
    images = torch.zeros(args.batch_size, spec.cams, size, size, 3, dtype=torch.uint8)
    policy = teacher_sac.Policy(spec, images[0])
    optimizer = teacher_sac.Muon(policy.parameters())

    def update() -> None:
        if role == "teacher":  # for the next observations
            with torch.no_grad():
                policy(images)
        action, _ = policy(images)
        action.sum().backward()
        optimizer.step()

    update_seconds = time_calls(update)
    policy.eval()
    return update_seconds, time_calls(lambda: policy.act(images[:1].numpy()))


def time_simulator(role: str, args: Any) -> tuple[float, float]:
    """A step in training, and one in a trial."""
    spec = spec_of(role, args)
    trial_env = training_env = teacher_sac.LiftEnv(spec.task, spec.cams, spec.image_size)
    if role == "student":
        cams = args.teacher_cams or distill_student.DEFAULT_TEACHER_CAMS
        teacher = distill_student.PolicySpec("teacher", args.task, cams, teacher_sac.Args.width)
        kind: Any = (
            distill_student.RandomisedEnv if args.domain_rand else distill_student.StudentEnv
        )
        training_env = kind(args, teacher, distill_student.Progress(1, spread=1))
    return time_steps(training_env), time_steps(trial_env)


def time_steps(env: Any) -> float:
    env.reset(seed=0)
    downwards = np.zeros(ACTION_SIZE)
    downwards[2] = -1
    return time_calls(lambda: env.step(downwards))


def time_calls(function: Callable[[], object]) -> float:
    function()  # the first call is slow
    started = time.monotonic()
    calls = 0
    while time.monotonic() - started < TIMED_SECONDS:
        function()
        calls += 1
    return (time.monotonic() - started) / calls

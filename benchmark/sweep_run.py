"""Carry out planned runs, on this machine or through Slurm, and let them save when stopped."""

import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_inputs import one_line
from sweep_plan import Job
from sweep_time import seconds_left

from evaluate import (
    STOP_SIGNALS,
    InputError,
    check_limits,
    refuse_idle_flags,
    require,
    run_script,
    tell,
    usable_cores,
)
from teacher_sac import Stopped, StopSignals

POLL_SECONDS = 0.2
PROGRESS_SECONDS = 30
SLOW_NODE_FACTOR = 3  # a Slurm job asks for this multiple of its expected time,
SPARE_MINUTES = 30  # and this much more


@dataclass(kw_only=True)
class Resources:
    plan: bool = False
    """list the runs and the expected time, and run nothing"""
    cores: int = field(default_factory=usable_cores)
    """local cores to fill; a run takes about 2"""
    memory_gb: float | None = None
    """local memory to fill; by default what is free now"""
    slurm: bool = False
    """submit each run to Slurm, through submitit"""
    slurm_options: tuple[str, ...] = ()
    """sbatch options, such as partition=gpu gres=gpu:1 time=120"""

    def check(self) -> None:
        check_limits(self, {"cores": (1, 10**5), "memory_gb": (0, math.inf)})
        rules: list[tuple[str, object, str]] = [
            ("slurm_options", not self.slurm, "without --slurm"),
            ("cores", self.slurm, "with --slurm"),
            ("memory_gb", self.slurm, "with --slurm"),
        ]
        refuse_idle_flags(self, Resources(), rules)
        sbatch_options(self.slurm_options)


# ---- This machine --------------------------------------------------------------------------------


def free_gigabytes() -> float:
    """What the system can spare, within a container's limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        kibibytes = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]
        free = 1024 * int(kibibytes)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # there is no such file, or the limit is "max"
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free / 1e9


class Local:
    def __init__(self, cores: int, gigabytes: float) -> None:
        self.cores = cores
        self.gigabytes = gigabytes
        self.processes: dict[Path, subprocess.Popen] = {}

    def fits(self, jobs: list[Job]) -> bool:
        """Too few cores only slow a run down, so one may always have them all."""
        enough_cores = len(jobs) == 1 or sum(job.cores for job in jobs) <= self.cores
        return enough_cores and sum(job.gigabytes for job in jobs) <= self.gigabytes

    def start(self, job: Job) -> None:
        # In its own process group, the run is out of the terminal's reach. Only `stop` signals it.
        process = subprocess.Popen(job.command(), stdin=subprocess.DEVNULL, process_group=0)
        self.processes[job.folder] = process

    def ending(self, job: Job) -> str | None:
        """How the run has ended, if it has."""
        code = self.processes[job.folder].poll()
        if code is None:
            return None
        return f"exit status {code}" if code >= 0 else f"killed by signal {-code}"

    def stop(self) -> None:
        for process in self.processes.values():
            process.terminate()  # a trainer saves, then exits
        for process in self.processes.values():
            process.wait()


# ---- Slurm ---------------------------------------------------------------------------------------


def sbatch_options(words: tuple[str, ...]) -> dict[str, str]:
    options = {}
    for word in words:
        name, equals, value = word.partition("=")
        name = name.replace("-", "_")  # as submitit spells the options that these replace
        require(name and equals, "--slurm-options takes NAME=VALUE")
        require(name not in options, f"--slurm-options has {name} twice")
        options[name] = value
    return options


def slurm_task(command: list[str]) -> Callable[[], int]:
    """What a node runs. It is a closure, which submitit sends whole, so it imports nothing of ours.

    Slurm signals submitit's process, which ignores SIGTERM, and which kills its children or exits
    at the SIGUSR2 that warns of the time limit. So the trainer must be stopped first.
    """

    def task() -> int:
        received: list[int] = []
        trainer: subprocess.Popen | None = None

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            if trainer:
                trainer.terminate()

        handlers: dict[int, Any] = {}
        for number in STOP_SIGNALS:
            handlers[number] = signal.signal(number, pass_on)
        trainer = subprocess.Popen(command)
        if received:
            trainer.terminate()
        status = trainer.wait()

        # The trainer has saved, so submitit may now requeue a job that was pre-empted.
        for caught in set(received):
            if status != 0 and callable(handlers[caught]):
                handlers[caught](caught, None)
        return status

    return task


class Slurm:
    def __init__(self, options: tuple[str, ...]) -> None:
        self.options = sbatch_options(options)
        self.submitted: dict[Path, Any] = {}

    def fits(self, jobs: list[Job]) -> bool:
        return True  # the queue decides

    def start(self, job: Job) -> None:
        import submitit

        executor = submitit.SlurmExecutor(job.folder / "slurm")
        executor.update_parameters(
            job_name=job.folder.name,
            cpus_per_task=job.cores,
            mem=f"{math.ceil(job.gigabytes)}G",
            time=math.ceil(SLOW_NODE_FACTOR * seconds_left(job) / 60) + SPARE_MINUTES,
            additional_parameters=self.options,
        )
        try:
            self.submitted[job.folder] = executor.submit(slurm_task(job.command()))
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused {job.folder.name}: {one_line(error)}") from None

    def ending(self, job: Job) -> str | None:
        if not self.submitted[job.folder].done():
            return None
        return f"Slurm job {self.submitted.pop(job.folder).job_id}"

    def stop(self) -> None:
        if numbers := [submitted.job_id for submitted in self.submitted.values()]:
            subprocess.call(["scancel", *numbers], process_group=0)  # safe from a second Ctrl-C


# ---- The queue -----------------------------------------------------------------------------------

type Machine = Local | Slurm
type OnFinish = Callable[[Job], None]


def run(jobs: list[Job], args: Resources, on_finish: OnFinish = lambda _: None) -> None:
    """Show the plan and, unless that is all that was asked, carry it out."""
    machine = choose_machine(jobs, args)
    show_plan(jobs, machine)
    if not args.plan:
        run_all(jobs, machine, on_finish)


def choose_machine(jobs: list[Job], args: Resources) -> Machine:
    if args.slurm:
        require(args.plan or find_spec("submitit"), "--slurm needs `pip install submitit`")
        require(args.plan or which("sbatch"), "--slurm needs Slurm, but sbatch is not on the PATH")
        return Slurm(args.slurm_options)
    machine = Local(args.cores, free_gigabytes() if args.memory_gb is None else args.memory_gb)
    for job in jobs:
        require(
            job.finished or machine.fits([job]),
            f"a {job.role} needs {job.gigabytes:.1f} GB of the {machine.gigabytes:.1f} GB to "
            "spare; see --buffer-size and --memory-gb",
        )
    return machine


def show_plan(jobs: list[Job], machine: Machine) -> None:
    for job in jobs:
        state = "resume" if job.started else "new"
        if job.finished:
            state = "done"
        cost = f"{seconds_left(job) / 60:4.0f} min {job.gigabytes:5.1f} GB"
        labels = "; the same run as ".join([job.label, *job.duplicates])
        tell(f"{state:6} {cost}  {job.folder}  {labels}")

    left = [job for job in jobs if not job.finished]
    if not left:
        return
    at_once = 1
    while at_once < len(left) and machine.fits(left[: at_once + 1]):
        at_once += 1
    shared_out = sum(seconds_left(job) for job in left) / at_once
    chains = [seconds_left(job) + (seconds_left(job.teacher) if job.teacher else 0) for job in left]
    minutes = max(shared_out, *chains) / 60
    tell(f"{len(left)} of {len(jobs)} runs to do, {at_once} at a time: roughly {minutes:.0f} min")


class SweepProgress:
    """The time left is the work left, at the pace at which work has been done so far."""

    def __init__(self, jobs: list[Job]) -> None:
        self.runs = len(jobs)
        self.work = sum(map(seconds_left, jobs))
        self.started = self.shown = time.monotonic()

    def show_if_due(self, unfinished: list[Job]) -> None:
        now = time.monotonic()
        if not unfinished or now - self.shown < PROGRESS_SECONDS:
            return
        self.shown = now
        done = 1 - sum(map(seconds_left, unfinished)) / self.work
        line = f"{done:.0%} done, {self.runs - len(unfinished)} of {self.runs} runs ended"
        if done > 0:
            line += f", about {math.ceil((now - self.started) * (1 / done - 1) / 60)} min left"
        tell(f"{time.strftime('%H:%M:%S')} {line}")


def run_all(jobs: list[Job], machine: Machine, on_finish: OnFinish = lambda _: None) -> None:
    """Start each run once its teacher is done and it fits. A failure stops only its students."""
    waiting = [job for job in jobs if not job.finished]
    finished = [job for job in jobs if job.finished]
    running: list[Job] = []
    progress = SweepProgress(list(waiting))
    # A signal is held back while a run is being started, and while the runs save.
    with StopSignals() as stop:
        try:
            while waiting or running or finished:
                finished += collect_ended(running, machine)
                with stop.allowed():
                    while finished:
                        on_finish(finished.pop(0))
                for job in list(waiting):
                    stop.raise_if_requested()
                    start_if_ready(job, waiting, running, machine)
                with stop.allowed():
                    progress.show_if_due(waiting + running)
                    time.sleep(POLL_SECONDS if running else 0)
        except Stopped:
            tell("stopping; repeat the command to carry on", sys.stderr)
            raise
        finally:
            machine.stop()


def collect_ended(running: list[Job], machine: Machine) -> list[Job]:
    """Take the runs that have ended out of `running`, and return those that have a result."""
    finished = []
    for job in list(running):
        if ending := machine.ending(job):
            running.remove(job)
            if job.finished:
                announce("finished", job)
                finished.append(job)
            else:
                announce("FAILED", job, f"\n    {ending}; {job.log} ends: {last_words(job)}")
    return finished


def start_if_ready(job: Job, waiting: list[Job], running: list[Job], machine: Machine) -> None:
    if job.teacher and any(job.teacher.folder == other.folder for other in waiting + running):
        return
    if job.teacher and not job.teacher.finished:
        waiting.remove(job)
        announce("BLOCKED", job, ": its teacher failed")
    elif machine.fits([*running, job]):
        job.prepare()
        announce("resuming" if job.started else "starting", job)
        machine.start(job)
        waiting.remove(job)
        running.append(job)


def announce(event: str, job: Job, detail: str = "") -> None:
    tell(f"{time.strftime('%H:%M:%S')} {event:8} {job.folder}  {job.label}{detail}")


def last_words(job: Job) -> str:
    text = job.log.read_text(errors="replace").strip() if job.log.exists() else ""
    return text.splitlines()[-1] if text else "no output"


def require_finished(jobs: list[Job]) -> None:
    missing = sum(not job.finished for job in jobs)
    advice = "repeat the command to retry them"
    require(not missing, f"{missing} of {len(jobs)} runs have no result; {advice}")


def run_command(main: Callable[[], None]) -> None:
    """As `run_script`, which knows only evaluate.py's own `Stopped`."""

    def stoppable() -> None:
        try:
            main()
        except Stopped as stop:
            sys.exit(128 + stop.number)

    run_script(stoppable)

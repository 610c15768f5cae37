"""Run a grid of flags and seeds over one trainer, and compare the results in a table and a plot.

    python benchmark/sweep.py student --feat-loss mse sim none --seed 1 2 3

Every flag of the trainer takes one value or several; a switch takes true, false or both.
Repeat the command to carry on: finished runs are skipped, and interrupted ones resume.
"""

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Literal

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import sweep_report
from sweep_plan import INPUT_ERRORS, TRAINERS, Grid, Job, label, plan

from teacher_sac import CORES, InputError, require


@dataclass(kw_only=True)
class Resources:
    plan: bool = False
    """list the runs and the expected time, and run nothing"""
    cores: int = CORES
    """local cores to fill; a run takes about 2"""
    memory_gb: float | None = None
    """local memory to fill; by default what is free now"""
    slurm: bool = False
    """submit each run to Slurm, through submitit"""
    slurm_options: tuple[str, ...] = ()
    """sbatch options, such as partition=gpu gres=gpu:1 time=120"""

    def check(self) -> None:
        require(self.cores > 0, "--cores must be at least 1")
        require(self.slurm or not self.slurm_options, "--slurm-options needs --slurm")
        require(all("=" in option for option in self.slurm_options), "--slurm-options takes NAME=VALUE")


@dataclass
class Args(Resources):
    trainer: tyro.conf.Positional[Literal["teacher", "student"]]
    """teacher_sac.py or distill_student.py; it comes first, and its flags follow"""
    out: Path = Path("runs/sweep")
    """the folder for the runs, table.md and curves.png; sweeps in one folder share their runs"""
    train_teachers: bool = False
    """first train a teacher for each student's task, seed and --teacher-cams; set its flags as
    --teachers.FLAG, such as --teachers.num-demos 10 50"""


def read_command_line(words: list[str]) -> tuple[Args, Grid]:
    """Part the sweep's own flags from the grid."""
    own_names = {field.name.replace("_", "-") for field in fields(Args)}
    if {"-h", "--help"} & set(words):
        tyro.cli(Args, args=["--help"], description=__doc__)
    require(words and words[0] in TRAINERS, "name the trainer first, teacher or student; see --help")
    own = values = words[:1]
    grid: Grid = {}
    for word in words[1:]:
        if not word.startswith("--"):
            values.append(word)
            continue
        name, *attached = word[2:].split("=", 1)
        name = name.replace("_", "-")
        require(name not in grid, f"--{name} is given twice; list its values after one --{name}")
        if name.removeprefix("no-") in own_names:
            values = own
            own.append(word)
        else:
            values = grid[name] = attached
    args = tyro.cli(Args, args=own, description=__doc__)
    args.check()
    return args, grid


# ---- Where runs go -----------------------------------------------------------------------------------------


def free_gigabytes() -> float:
    """What the system can spare, within a container's limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, IndexError):
        free = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(Path(limit).read_text()))
    return free / 1e9


class Local:
    def __init__(self, cores: int, gigabytes: float) -> None:
        self.cores, self.gigabytes = cores, gigabytes
        self.processes: dict[Path, subprocess.Popen] = {}

    def fits(self, jobs: list[Job]) -> bool:
        """Too few cores only slow a run down, so one may always have them all."""
        enough_cores = len(jobs) == 1 or sum(job.cores for job in jobs) <= self.cores
        return enough_cores and sum(job.gigabytes for job in jobs) <= self.gigabytes

    def start(self, job: Job) -> None:
        # In its own process group, the run is out of the terminal's reach, and only `stop` interrupts it.
        self.processes[job.folder] = subprocess.Popen(job.command(), stdin=subprocess.DEVNULL, process_group=0)

    def ending(self, job: Job) -> str | None:
        code = self.processes[job.folder].poll()
        if code is None:
            return None
        return f"exit status {code}" if code >= 0 else f"killed by signal {-code}"

    def stop(self) -> None:
        for process in self.processes.values():
            process.terminate()  # a trainer saves, then exits
        for process in self.processes.values():
            process.wait()


class Slurm:
    def __init__(self, options: tuple[str, ...]) -> None:
        pairs = (option.split("=", 1) for option in options)
        self.options = {name.replace("-", "_"): value for name, value in pairs}
        self.submitted: dict = {}

    def fits(self, jobs: list[Job]) -> bool:
        return True  # the queue decides

    def start(self, job: Job) -> None:
        import submitit

        executor = submitit.SlurmExecutor(job.folder / "slurm")
        executor.update_parameters(
            job_name=job.folder.name,
            cpus_per_task=job.cores,
            mem=f"{math.ceil(job.gigabytes)}G",
            time=30 + math.ceil(3 * job.seconds_left / 60),  # minutes, with room for a slow node
            additional_parameters=self.options,
        )
        try:
            self.submitted[job.folder] = executor.submit(subprocess.call, job.command())
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused {job.folder.name}: {' '.join(str(error).split())}") from None

    def ending(self, job: Job) -> str | None:
        submitted = self.submitted[job.folder]
        return f"Slurm job {submitted.job_id}" if submitted.done() else None

    def stop(self) -> None:
        for submitted in self.submitted.values():
            if not submitted.done():
                submitted.cancel(check=False)  # Slurm sends SIGTERM first, on which a trainer saves


# ---- The sweep ---------------------------------------------------------------------------------------------


def show_plan(jobs: list[Job], machine: Local | Slurm) -> None:
    for job in jobs:
        state = "done" if job.finished else "resume" if job.started else "new"
        cost = f"{job.seconds_left / 60:4.0f} min {job.gigabytes:5.1f} GB"
        print(f"{state:6} {cost}  {job.folder}  {label(job, jobs)}")
    if left := [job for job in jobs if not job.finished]:
        at_once = max(count for count in range(1, len(left) + 1) if machine.fits(left[:count]))
        longest = max(job.seconds_left + (job.teacher.seconds_left if job.teacher else 0) for job in left)
        minutes = max(sum(job.seconds_left for job in left) / at_once, longest) / 60
        print(f"{len(left)} of {len(jobs)} runs to do, {at_once} at a time: roughly {minutes:.0f} min")


def last_words(job: Job) -> str:
    lines = job.log.read_text(errors="replace").strip().splitlines() if job.log.exists() else []
    return lines[-1] if lines else "no output"


def run_all(jobs: list[Job], machine: Local | Slurm, on_finish: Callable[[Job], None] = lambda _: None) -> None:
    """Start each run once its teacher has finished and there is room. A failure stops only its students."""
    waiting = [job for job in jobs if not job.finished]
    running: list[Job] = []

    def tell(event: str, job: Job, detail: str = "") -> None:
        print(f"{time.strftime('%H:%M:%S')} {event:8} {job.folder}  {label(job, jobs)}{detail}", flush=True)

    try:
        for job in jobs:
            if job.finished:
                on_finish(job)
        while waiting or running:
            for job in list(running):
                if ending := machine.ending(job):
                    running.remove(job)
                    if job.finished:
                        tell("finished", job)
                        on_finish(job)
                    else:
                        tell("FAILED", job, f"\n    {ending}; {job.log} ends: {last_words(job)}")
            for job in list(waiting):
                if job.teacher and job.teacher.folder in (other.folder for other in waiting + running):
                    continue
                if job.teacher and not job.teacher.finished:
                    waiting.remove(job)
                    tell("BLOCKED", job, ": its teacher failed")
                elif machine.fits([*running, job]):
                    job.folder.mkdir(parents=True, exist_ok=True)
                    tell("resuming" if job.started else "starting", job)
                    machine.start(job)
                    waiting.remove(job)
                    running.append(job)
            time.sleep(0.2)
    finally:
        machine.stop()


def run(jobs: list[Job], args: Resources, on_finish: Callable[[Job], None] = lambda _: None) -> None:
    """Show the plan and, unless that is all that was asked, carry it out."""
    machine: Local | Slurm
    if args.slurm:
        require(args.plan or find_spec("submitit"), "--slurm needs `pip install submitit`")
        require(args.plan or which("sbatch"), "--slurm needs Slurm, but sbatch is not on the PATH")
        machine = Slurm(args.slurm_options)
    else:
        machine = Local(args.cores, free_gigabytes() if args.memory_gb is None else args.memory_gb)
        for job in jobs:
            shortage = f"a {job.role} needs {job.gigabytes:.1f} GB of the {machine.gigabytes:.1f} GB to spare"
            require(job.finished or machine.fits([job]), f"{shortage}; see --buffer-size and --memory-gb")
    show_plan(jobs, machine)
    if not args.plan:
        run_all(jobs, machine, on_finish)


def exit_if_unfinished(jobs: list[Job]) -> None:
    if missing := sum(not job.finished for job in jobs):
        sys.exit(f"error: {missing} of {len(jobs)} runs have no result; repeat the command to retry them")


def sweep(jobs: list[Job], args: Args) -> None:
    run(jobs, args)
    if args.plan:
        return
    table = sweep_report.table(jobs)
    (args.out / "table.md").write_text(table, encoding="utf-8")
    sweep_report.plot(jobs).savefig(args.out / "curves.png", dpi=120)
    print("", table, args.out / "table.md", args.out / "curves.png", sep="\n")
    exit_if_unfinished(jobs)


def main() -> None:
    args, grid = read_command_line(sys.argv[1:])
    sweep(plan(args.trainer, grid, args.out, args.train_teachers), args)


def interrupt(number: int, frame: object) -> None:
    print("stopping; repeat the command to carry on", file=sys.stderr)
    sys.exit(128 + number)


def run_command(command: Callable[[], None]) -> None:
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # a closed terminal, unless under nohup
        signal.signal(signal.SIGHUP, interrupt)
    try:
        command()
    except (*INPUT_ERRORS, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run_command(main)

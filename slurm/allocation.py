"""Query, requeue or replace the Slurm job whose batch script this process is."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from trapezia.console import warn
from trapezia.ranks import free_port
from trapezia.slurm import client
from trapezia.slurm.client import SlurmError
from trapezia.stopping import DEADLINE_VARIABLE

# What sbatch's command line may have changed, beside the script's own directives.
REQUEST_VARIABLES = {
    "SLURM_JOB_NAME": "job-name",
    "SLURM_JOB_PARTITION": "partition",
    "SLURM_JOB_ACCOUNT": "account",
    "SLURM_JOB_QOS": "qos",
    "SLURM_JOB_RESERVATION": "reservation",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_MEM_PER_CPU": "mem-per-cpu",
    "SLURM_ARRAY_TASK_ID": "array",
}
REQUEST_FIELDS = {"TimeLimit": "time", "Feature": "constraint", "WorkDir": "chdir", "Comment": "comment"}


def current_job_id() -> str:
    """Return JOB, or ARRAY_TASK. The last task of an array has the array's own id, which names every task."""
    env = os.environ
    is_task = "SLURM_ARRAY_TASK_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if is_task else env["SLURM_JOB_ID"]


def _query_job(*fields: str) -> dict[str, str]:
    return client.squeue(fields, "--states=all", f"--jobs={current_job_id()}")[0]


def make_task_variables(save_minutes: float) -> dict[str, str]:
    """Make the variables that say where the ranks meet and when they stop. The job script's own ones win."""
    variables = {
        "MASTER_ADDR": _find_node_address(),
        "MASTER_PORT": str(free_port(int(os.environ["SLURM_JOB_ID"]))),  # The first rank runs here.
        "PYTHONUNBUFFERED": "1",
    }
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
        # 22.05's srun does not inherit the count.
        variables |= {"OMP_NUM_THREADS": cores, "SRUN_CPUS_PER_TASK": cores}
    times = _query_job("StartTime", "EndTime")
    with suppress(ValueError):  # no time limit
        start, end = int(times["StartTime"]), int(times["EndTime"])
        variables[DEADLINE_VARIABLE] = f"{end - min(60 * save_minutes, (end - start) / 3):.0f}"
    return {name: value for name, value in variables.items() if name not in os.environ}


def job_end_reason() -> Literal["requeued", "cancelled"] | None:
    """Say whether Slurm or a person has ended this job. None means that continuing it is up to us."""
    job = _query_job("State", "Reason", "RestartCnt", "PreemptTime")
    if int(job["RestartCnt"]) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return "requeued"
    ended_by_slurm = job["Reason"] == "TimeLimit" or job["PreemptTime"].isdecimal()
    return None if job["State"] == "RUNNING" or ended_by_slurm else "cancelled"


def requeue(excluded: str | None = None) -> bool:
    """Put this job back in the queue, off the `excluded` nodes. Return False if that is not allowed."""
    try:
        client.call("scontrol", "requeue", current_job_id())
    except SlurmError:
        return job_end_reason() == "requeued"
    if excluded:  # Only a pending job's nodes can be changed.
        with suppress(SlurmError):
            client.call("scontrol", "update", f"JobId={current_job_id()}", f"ExcNodeList={excluded}")
    return True


def list_excluded_nodes(*more: str) -> str | None:
    """List the nodes that this job excludes, and `more` too if Slurm can still place it without them."""
    with suppress(SlurmError):
        shown = re.search(
            r"ExcNodeList=([^(\s]\S*)", client.call("scontrol", "show", "job", current_job_id())
        )
        before = shown[1] if shown else None
        if more:
            nodes = ",".join(filter(None, [before, *more]))
            with suppress(SlurmError):
                options, script = _read_request()
                client.call("sbatch", "--test-only", *options, f"--exclude={nodes}", script=script)
                return nodes
        return before
    return None


def submit_successor(variables: Mapping[str, str], excluded: str | None = None) -> str:
    """Submit a held job with this one's script and resources, and make this job's dependents wait for it."""
    options, script = _read_request()
    options += [f"--exclude={excluded}"] if excluded else []
    # While this job's ranks live, they hold the run's lock.
    options += [f"--dependency=afterany:{current_job_id()}"]
    successor = client.sbatch("--hold", "--export=ALL", *options, script=script, variables=variables)
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
        successor += f"_{index}"
    _redirect_dependents(current_job_id(), successor)
    return successor


def _read_request() -> tuple[list[str], str]:
    """Return the sbatch options and the script that would ask for this job again."""
    request = {flag: os.environ.get(name) for name, flag in REQUEST_VARIABLES.items()}
    job = _query_job(*REQUEST_FIELDS, "STDOUT", "Requeue")
    request |= {flag: job[field] for field, flag in REQUEST_FIELDS.items() if job[field] != "(null)"}
    script = client.call("scontrol", "write", "batch_script", os.environ["SLURM_JOB_ID"], "-")
    # Unlike Path.is_file, this outlasts a failing disk.
    if not re.search(r"^#SBATCH +--output", script, re.MULTILINE) and os.path.isfile(job["STDOUT"]):  # noqa: PTH113
        request |= {"output": job["STDOUT"].replace("%", "%%"), "open-mode": "append"}
    options = [f"--{flag}={value}" for flag, value in request.items() if value]
    return [*options, *(["--no-requeue"] if job["Requeue"] == "0" else [])], script


def _redirect_dependents(old: str, new: str) -> None:
    jobs = client.squeue(("Dependency",), "--me")
    array, is_task, _ = old.partition("_")
    tasks = [job["id"] for job in jobs if job["id"].startswith(f"{array}_")]
    for job in jobs:
        before = re.sub(r"\(\w+\)", "", job["Dependency"])
        if is_task:  # A job that waits for the whole array now waits for each of its remaining tasks.
            before = before.replace(f":{array}_*", ":" + ":".join(tasks))
        after, count = re.subn(rf"(?<=:){old}(?![\d_])", new, before)
        if count and job["id"] != new:
            try:
                client.call("scontrol", "update", f"JobId={job['id']}", f"Dependency={after}")
            except SlurmError as error:  # It may just have been cancelled. The successor must still start.
                warn(f"Job {job['id']} could not be made to wait for job {new}: {error}")


def _find_node_address() -> str:
    """A node's name in Slurm need not resolve, and some sites hide their nodes from users."""
    with suppress(SlurmError):
        shown = client.call("scontrol", "show", "node", os.environ["SLURMD_NODENAME"])
        if found := re.search(r"NodeAddr=(\S+)", shown):
            return found[1]
    return socket.gethostname()

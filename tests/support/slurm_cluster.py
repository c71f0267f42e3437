"""A real two-node Slurm cluster on loopback, with its own ports, munge key and socket."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.stand_in import wait_for
from trapezia.ranks import free_port

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
Prolog={folder}/prolog
MpiDefault=none
MailProg=/bin/true
MessageTimeout=30
MinJobAge=3600
KillWait=20
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=256 RealMemory=2000000 Gres=gpu:8
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=n1,n2 Default=YES GraceTime=60
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=closed Nodes=n1,n2 State=DOWN
EnforcePartLimits=ALL
"""
# Daemons are in sbin, which a user's PATH may lack.
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])


@dataclass(frozen=True)
class Cluster:
    folder: Path

    def call(self, *words, **options):
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def queued(self):
        """The ids of jobs that have not ended."""
        return self.call("squeue", "--noheader", "--array", "--format=%i").split()

    def field(self, job, name):
        """One of squeue's fields, also of a job that has ended. Times are Unix times."""
        unix = os.environ | {"SLURM_TIME_FORMAT": "%s"}
        return self.call(
            "squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:500", env=unix
        )

    def drain(self, *jobs, seconds=600):
        """Wait for these jobs to end, or for all."""
        wait_for(
            lambda: not [job for job in self.queued() if not jobs or job in jobs],
            seconds,
            lambda: self.call("squeue"),
            pause=1,
        )

    def fail_next_prolog(self, job):
        """Slurm then drains the node, and holds the job."""
        (self.folder / f"failing-{job}").touch()

    def resume_nodes(self):
        if drained := self.call("sinfo", "-h", "-p", "main", "-t", "drain", "-o", "%N"):
            self.call("scontrol", "update", f"NodeName={drained}", "State=RESUME")

    def cancel_all(self):
        if jobs := self.queued():
            subprocess.run(["scancel", "--quiet", *jobs], check=False)
            self.drain(seconds=90)


@contextmanager
def slurm_cluster(unavailable):
    """Start the daemons and point Slurm's commands at them. Calls `unavailable(reason)` if it cannot."""
    programs = {name: shutil.which(name, path=SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd")}
    if not all(programs.values()) or os.geteuid() != 0:
        unavailable("needs root, and the packages slurm-wlm and munge")

    with ExitStack() as stack:
        # munged wants every parent of its socket open to all, which pytest's folders are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        _configure(folder)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(name, *words):
            log = stack.enter_context((folder / f"{name}-{words[-1][-2:]}.out").open("w"))
            daemon = subprocess.Popen([programs[name], *words], stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = ("key", "pid", "seed", "log")
        start(
            "munged",
            f"--socket={folder}/munge.socket",
            *(f"--{kind}-file={folder}/munge.{kind}" for kind in files),
            "-F",
        )
        wait_for((folder / "munge.socket").exists, 60)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        cluster = Cluster(folder)
        wait_for(
            lambda: cluster.call("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D") == "2",
            120,
            lambda: "".join(log.read_text() for log in folder.glob("*.out")),
        )
        stack.callback(cluster.cancel_all)
        yield cluster


def _configure(folder):
    first = free_port()  # at random, since each of pytest's workers may start a cluster
    ports = [first, free_port(first + 1), free_port(first + 2)]
    host = socket.gethostname().split(".")[0]
    settings = CONFIGURATION.format(folder=folder, ports=ports, host=host, user=getpass.getuser())
    (folder / "slurm.conf").write_text(settings)
    for name in ("state", "spool-n1", "spool-n2"):
        (folder / name).mkdir()
    (folder / "prolog").write_text(f"#!/bin/sh\n! /bin/rm {folder}/failing-$SLURM_JOB_ID 2>/dev/null\n")
    (folder / "prolog").chmod(0o755)
    # Slurm counts a GPU for each file named here. Nothing opens them.
    for index in range(8):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"NodeName=n[1-2] Name=gpu File={folder}/gpu[0-7]\n")
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))

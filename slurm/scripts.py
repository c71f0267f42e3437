"""The job scripts of a study."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trapezia.errors import UserError
from trapezia.files import write_text
from trapezia.slurm.site import Site, memory_of, option_words
from trapezia.slurm.snapshot import Snapshot
from trapezia.study.folder import StudyFolder
from trapezia.study.steps import Step, read_record

PLAIN = re.compile(r"[\w%+,./:=@-]+", re.ASCII)
KEEP_PYTHONPATH = "${PYTHONPATH:+:$PYTHONPATH}"
UNSET_THREADS = "unset SRUN_CPUS_PER_TASK OMP_NUM_THREADS MKL_NUM_THREADS  # the submitting shell's"
WIDTH = 100
SMOKE_MINUTES = 60  # A short job fits the gaps in a busy queue.
LONGEST_ARRAY = 1000  # Slurm's default MaxArraySize


@dataclass(frozen=True)
class Job:
    name: str
    steps: Mapping[int | None, Step]  # by array index; None if it is no array

    @property
    def first(self) -> Step:
        return next(iter(self.steps.values()))

    @property
    def needs(self) -> list[str]:
        """An array waits for what any of its steps needs."""
        return list(dict.fromkeys(name for step in self.steps.values() for name in step.needs))

    def log_name(self, index: int | str | None) -> str:
        return f"{self.name}.log" if index is None else f"{self.name}.{index}.log"


def jobs_of(steps: Sequence[Step], chosen: Sequence[Step], folder: StudyFolder) -> list[Job]:
    """The jobs that run the chosen steps."""
    arrays: dict[str, list[Step]] = {}
    for step in steps:
        arrays.setdefault(step.array or step.name, []).append(step)
    names = {step.name for step in chosen}
    jobs: dict[str, dict[int | None, Step]] = {}
    for name, members in arrays.items():
        places = _places(name, members, folder) if len(members) > 1 else [(members[0].name, None)]
        for step, (label, index) in zip(members, places, strict=True):
            if step.name in names:
                jobs.setdefault(label, {})[index] = step
    return [Job(name, members) for name, members in jobs.items()]


def _places(array: str, members: Sequence[Step], folder: StudyFolder) -> Sequence[tuple[str, int | None]]:
    """Each step's job and index. It keeps those of its log, also when a new seed has come before it."""
    free: dict[str | None, tuple[str, int]] = {}
    for position in range(len(members)):
        block, index = divmod(position, LONGEST_ARRAY)
        job = Job(f"{array}+{block}" if block else array, {})
        free[job.log_name(index)] = job.name, index
    kept = [free.pop(read_record(folder.record(step.name)).log, None) for step in members]
    rest = iter(free.values())
    return [place or next(rest) for place in kept]


def write_script(job: Job, site: Site, folder: StudyFolder, into: Path, code: Snapshot) -> Path:
    if re.search(r"[\\:]", str(folder.path)):
        raise UserError(f"{folder.path} has a backslash or a colon, which jobs cannot work with. Rename it.")
    header = [f"#SBATCH {' '.join(map(_directive_word, words))}" for words in options_of(job, site, folder)]
    if needs := job.needs:
        after = ", ".join(needs) if len(needs) <= 3 else f"{needs[0]} and {len(needs) - 1} more steps"
        header.append(f"# Submitted to start after {after}.")
    setup = ["set -e", UNSET_THREADS, *site.setup]
    setup.append(f"export PYTHONPATH={shlex.quote(str(code.path))}{KEEP_PYTHONPATH}")
    variables = {"TRAPEZIA_SNAPSHOT": str(code.path), "TRAPEZIA_COMMIT": code.commit, **folder.variables}
    setup += [f"export {name}={shlex.quote(value)}" for name, value in variables.items() if value]
    if site.offline:
        setup.append("export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1")
    paragraphs = ["#!/bin/bash", *header], setup, _body(job, site, folder)
    path = into / f"{job.name}.sbatch"
    # The site's lines and options may hold a token.
    write_text(path, "\n\n".join("\n".join(lines) for lines in paragraphs) + "\n", private=True)
    return path


def layout(ranks: int, site: Site) -> tuple[int, int]:
    """Nodes, and ranks on each."""
    per_node = max(count for count in range(1, max(1, site.gpus_per_node) + 1) if ranks % count == 0)
    return ranks // per_node, per_node


def options_of(job: Job, site: Site, folder: StudyFolder) -> list[list[str]]:
    """The words of each of the job's sbatch options."""
    ranks = job.first.ranks
    nodes, per_node = layout(ranks or 1, site)
    gpus = f"{site.gpu_type}:{per_node}" if site.gpu_type else per_node
    log = job.log_name(None if None in job.steps else "%a")
    values = {
        "job-name": job.name,
        "array": None if None in job.steps else ",".join(map(str, job.steps)),
        "partition": site.partition if ranks else site.cpu_partition or site.partition,
        "account": site.account,
        "qos": site.qos,
        "time": SMOKE_MINUTES if job.first.is_smoke(folder) and site.minutes > SMOKE_MINUTES else site.time,
        "nodes": nodes,
        "ntasks-per-node": per_node,
        "gpus-per-node": gpus if ranks and site.gpus_per_node else None,
        "cpus-per-task": site.cpus_per_rank if ranks else site.cpu_job_cpus,
        "mem": memory_of(site.memory_per_rank, per_node) if ranks else memory_of(site.cpu_job_memory),
        "chdir": Path.cwd(),
        "output": f"{str(folder.logs).replace('%', '%%')}/{log}",
        "open-mode": "append",
        "export": "ALL",
    }
    extra = [
        option_words(text) for text in (*site.options, *(site.gpu_options if ranks else site.cpu_options))
    ]
    given = {word.partition("=")[0] for words in extra for word in words}
    # Slurm refuses two ways of asking for one thing.
    if given & {"--mem-per-cpu", "--mem-per-gpu"}:
        values["mem"] = None
    if "--export" in given:
        values["export"] = None
    if any(re.search(r"(^|[=,])gpu(:|$)", word) for words in extra if "--gres" in words[0] for word in words):
        values["gpus-per-node"] = None
    own = [[f"--{name}={value}"] for name, value in values.items() if value is not None]
    return [*own, *([] if "--no-requeue" in given else [["--requeue"]]), *extra]


def _directive_word(word: str) -> str:
    """sbatch has its own reader for these lines: no expansion, and a backslash escapes within quotes."""
    if re.search(r"[\r\n\0]", word):
        raise UserError(f"{word!r} has a line break, which an sbatch option cannot hold.")
    if PLAIN.fullmatch(word):
        return word
    name, equals, value = word.partition("=") if re.match(r"--[\w-]+=", word) else ("", "", word)
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _body(job: Job, site: Site, folder: StudyFolder) -> list[str]:
    if None in job.steps:
        return [_command(job.first, site, folder, "")]
    lines = ['case "$SLURM_ARRAY_TASK_ID" in']
    for index, step in job.steps.items():
        lines += [f"{index}) # {step.name}", _command(step, site, folder, "  ") + " ;;"]
    return [*lines, "esac"]


def _command(step: Step, site: Site, folder: StudyFolder, indent: str) -> str:
    options = [
        "--record",
        str(folder.record(step.name)),
        "--until" if step.stops else "--output",
        step.output,
    ]
    options += ["--retries", str(site.retries), "--save_minutes", f"{site.save_minutes:g}"]
    lines = _wrapped(["exec", site.interpreter, "-P", "-m", "trapezia.slurm", *options])
    return indent + f" \\\n{indent}  ".join([*lines, *_wrapped(step.command)])


def _wrapped(words: Sequence[str]) -> list[str]:
    """Quoted, and broken only before a flag or a path."""
    phrases: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        if not phrases or word.startswith("--") or (word.startswith("/") and before.startswith("/")):
            phrases.append(shlex.quote(word))
        else:
            phrases[-1] += " " + shlex.quote(word)
    lines = phrases[:1]
    for phrase in phrases[1:]:
        if len(lines[-1]) + len(phrase) < WIDTH:
            lines[-1] += " " + phrase
        else:
            lines.append(phrase)
    return lines

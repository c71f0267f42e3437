"""What Slurm runs for a study: its jobs, their scripts, and a snapshot of the code.

Jobs run the snapshot, so that a later edit does not reach those that still wait in the queue.
"""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import trapezia
from trapezia.errors import UserError, is_transient
from trapezia.eval.user_code import SNAPSHOT_VARIABLE, code_file, copy_in_snapshot, user_modules
from trapezia.files import write_text
from trapezia.models.checkpoint import read_config
from trapezia.models.loading import locate
from trapezia.models.own_mixers import mixer_files
from trapezia.slurm.site import Site, scale_memory, split_option
from trapezia.study.folder import StudyFolder, read_record
from trapezia.study.steps import Evaluate, Step, Train, expand_steps
from trapezia.train.config import TrainConfig
from trapezia.train.provenance import read_commit

PLAIN = re.compile(r"[\w%+,./:=@-]+", re.ASCII)
KEEP_PYTHONPATH = "${PYTHONPATH:+:$PYTHONPATH}"
UNSET_THREADS = "unset SRUN_CPUS_PER_TASK OMP_NUM_THREADS MKL_NUM_THREADS  # the submitting shell's"
WIDTH = 100
SMOKE_MINUTES = 60  # A short job fits the gaps in a busy queue.
LONGEST_ARRAY = 1000  # Slurm's default MaxArraySize
# What a wheel holds. In a checkout, data/ and eval/ are parts of the package, and may hold a user's data too.
CODE_SUFFIXES = (".py", ".yaml", ".sbatch", ".sh", ".cpp", ".h", ".html", ".jinja", ".css", ".typed")


@dataclass(frozen=True)
class Job:
    """One call of sbatch, which runs one step or an array of steps."""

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


@dataclass(frozen=True)
class Snapshot:
    """A copy of the code. Jobs put `path` first on Python's path."""

    path: Path
    commit: str | None = None


# Jobs


def group_jobs(steps: Sequence[Step], chosen: Sequence[Step], folder: StudyFolder) -> list[Job]:
    """Group the `chosen` ones of a study's steps into jobs."""
    arrays: dict[str, list[Step]] = {}
    for step in steps:
        arrays.setdefault(step.array or step.name, []).append(step)
    names = {step.name for step in chosen}
    jobs: dict[str, dict[int | None, Step]] = {}
    for name, members in arrays.items():
        places = _assign_indices(name, members, folder) if len(members) > 1 else [(members[0].name, None)]
        for step, (label, index) in zip(members, places, strict=True):
            if step.name in names:
                jobs.setdefault(label, {})[index] = step
    return [Job(name, members) for name, members in jobs.items()]


def _assign_indices(
    array: str, members: Sequence[Step], folder: StudyFolder
) -> Sequence[tuple[str, int | None]]:
    """Give each step a job and an index. A step keeps those of its log, also if a new seed precedes it."""
    free: dict[str | None, tuple[str, int]] = {}
    for position in range(len(members)):
        block, index = divmod(position, LONGEST_ARRAY)
        job = Job(f"{array}+{block}" if block else array, {})
        free[job.log_name(index)] = job.name, index
    kept = [free.pop(read_record(folder.record(step.name)).log, None) for step in members]
    rest = iter(free.values())
    return [place or next(rest) for place in kept]


# Scripts


def write_script(job: Job, site: Site, folder: StudyFolder, into: Path, code: Snapshot) -> Path:
    """Write a job's script in the folder `into`, and return its path."""
    if re.search(r"[\\:]", str(folder.path)):
        raise UserError(f"{folder.path} has a backslash or a colon, which jobs cannot work with. Rename it.")
    header = [
        f"#SBATCH {' '.join(map(_quote_directive, words))}"
        for words in make_sbatch_options(job, site, folder)
    ]
    if needs := job.needs:
        after = ", ".join(needs) if len(needs) <= 3 else f"{needs[0]} and {len(needs) - 1} more steps"
        header.append(f"# Submitted to start after {after}.")
    setup = ["set -e", UNSET_THREADS, *site.setup]
    setup.append(f"export PYTHONPATH={shlex.quote(str(code.path))}{KEEP_PYTHONPATH}")
    variables = {SNAPSHOT_VARIABLE: str(code.path), "TRAPEZIA_COMMIT": code.commit, **folder.variables}
    setup += [f"export {name}={shlex.quote(value)}" for name, value in variables.items() if value]
    if site.offline:
        setup.append("export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1")
    paragraphs = ["#!/bin/bash", *header], setup, _format_body(job, site, folder)
    path = into / f"{job.name}.sbatch"
    # The site's lines and options may hold a token.
    write_text(path, "\n\n".join("\n".join(lines) for lines in paragraphs) + "\n", private=True)
    return path


def spread_ranks(ranks: int, site: Site) -> tuple[int, int]:
    """Return the number of nodes, and of ranks on each, that hold the ranks evenly."""
    per_node = max(count for count in range(1, max(1, site.gpus_per_node) + 1) if ranks % count == 0)
    return ranks // per_node, per_node


def make_sbatch_options(job: Job, site: Site, folder: StudyFolder) -> list[list[str]]:
    """Return the words of each of the job's sbatch options. The site's own options come last."""
    ranks = job.first.ranks
    nodes, per_node = spread_ranks(ranks or 1, site)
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
        "cpus-per-task": site.cpus_per_rank if ranks else 1 if job.first.is_stack else site.cpu_job_cpus,
        "mem": scale_memory(site.memory_per_rank, per_node) if ranks else scale_memory(site.cpu_job_memory),
        "chdir": Path.cwd(),
        "output": f"{str(folder.logs).replace('%', '%%')}/{log}",
        "open-mode": "append",
        "export": "ALL",
    }
    extra = [
        split_option(text) for text in (*site.options, *(site.gpu_options if ranks else site.cpu_options))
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


def _quote_directive(word: str) -> str:
    """sbatch has its own reader for these lines: no expansion, and a backslash escapes within quotes."""
    if re.search(r"[\r\n\0]", word):
        raise UserError(f"{word!r} has a line break, which an sbatch option cannot hold.")
    if PLAIN.fullmatch(word):
        return word
    name, equals, value = word.partition("=") if re.match(r"--[\w-]+=", word) else ("", "", word)
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _format_body(job: Job, site: Site, folder: StudyFolder) -> list[str]:
    if None in job.steps:
        return [_format_command(job.first, site, folder, "")]
    lines = ['case "$SLURM_ARRAY_TASK_ID" in']
    for index, step in job.steps.items():
        lines += [f"{index}) # {step.name}", _format_command(step, site, folder, "  ") + " ;;"]
    return [*lines, "esac"]


def _format_command(step: Step, site: Site, folder: StudyFolder, indent: str) -> str:
    """The last line of a script, which hands the step to the supervisor."""
    options = ["--record", str(folder.record(step.name))]
    options += ["--selection" if step.candidates else "--until" if step.stops else "--output", step.output]
    options += ["--retries", str(site.retries), "--save_minutes", f"{site.save_minutes:g}"]
    for name, each in step.candidates.items():
        options += ["--candidate", name, each.key(folder), each.output, shlex.join(each.command)]
    lines = _wrap_words(["exec", site.interpreter, "-P", "-m", "trapezia.slurm", *options])
    return indent + f" \\\n{indent}  ".join([*lines, *_wrap_words(step.command)])


def _wrap_words(words: Sequence[str]) -> list[str]:
    """Quote the words, and break them into lines only before a flag or a path."""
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


# The snapshot


def take_snapshot(destination: Path, steps: Sequence[Step]) -> Snapshot:
    """Copy trapezia, and the user's own mixers, evaluators and interventions that the steps run."""
    _copy_code(Path(trapezia.__file__).parent, destination / "trapezia")
    actions = [step.action for step in expand_steps(steps)]
    mixers = {_find_own_mixer(action.config) for action in actions if isinstance(action, Train)}
    for mixer in sorted(filter(None, mixers)):
        for module, file in mixer_files(mixer).items():
            _copy_module(module, file.path, destination)
    names = {name for action in actions if isinstance(action, Evaluate) for name in action.user_code}
    for name in sorted(names):
        _copy_user_code(name, destination)
    return Snapshot(destination, read_commit())


def _find_own_mixer(config: TrainConfig) -> str | None:
    """Name the user's mixer that a run uses itself, or trusts the model of `init_from` to name."""
    model, source = config.model, config.init_from
    if not model.has_own_mixer and config.trust_code and source and Path(source).expanduser().exists():
        try:
            model = read_config(locate(source), trust_code=True)
        except UserError as error:  # The source may be a run that has yet to save.
            if is_transient(error):
                raise
    return model.mixer if model.has_own_mixer else None


def _copy_user_code(name: str, destination: Path) -> None:
    if path := code_file(name):
        copy = copy_in_snapshot(path, destination)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(path).expanduser(), copy)
    with suppress(UserError):  # It may import what only the site's set-up lines provide.
        for module, file in user_modules(name).items():
            _copy_module(module, file.path, destination)


def _copy_module(module: str, file: Path, destination: Path) -> None:
    """Copy a module, or a whole package. An installed library stays where it is."""
    parts = module.split(".")
    if parts[0] == "trapezia" or {"site-packages", "dist-packages"} & {*file.parts}:
        return
    copy = destination.joinpath(*parts)
    if file.stem == "__init__":
        _copy_code(file.parent, copy)
    else:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy.with_name(file.name))


def _copy_code(folder: Path, copy: Path) -> None:
    """Copy the source files of a folder. Links to folders become real folders, and studies are left out."""
    copy.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir() and not StudyFolder(path).description.exists():
            _copy_code(path, copy / path.name)
        elif path.suffix in CODE_SUFFIXES and path.is_file():
            shutil.copy(path, copy / path.name)

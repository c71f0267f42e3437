"""`Evaluator`: all that commands, studies, `fetch` and reports know about one way to evaluate a model.

The smallest one has a name and a function that makes its `Job`:

    endings = Evaluator(name="endings", job=make_job)

In a file of the user's it runs as `trapezia eval my_evals.py:endings RUN`. A built-in one also has a line in
`registry.py`, and its module imports no torch, so that `--help` and planning a study stay quick.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from trapezia.config import Setting, build_config, check_known, list_settings, parse_value
from trapezia.errors import UserError
from trapezia.eval.options import Precision, ResultOptions, SubjectOptions
from trapezia.files import glob_paths

if TYPE_CHECKING:
    from trapezia.eval.corpora import Corpus
    from trapezia.eval.downloads import Download
    from trapezia.eval.job import Job
    from trapezia.eval.measures import Measure, Sample
    from trapezia.eval.results import Evaluation
    from trapezia.eval.subject import Subject
    from trapezia.models.config import ModelConfig

Options = TypeVar("Options")

SHARED_FLAGS = list_settings(ResultOptions) | list_settings(SubjectOptions)


@dataclass(frozen=True)
class NoOptions:
    """The options of an evaluator that takes only the shared flags."""


@dataclass(frozen=True, kw_only=True)
class Evaluator(Generic[Options]):
    """One way to evaluate a checkpoint. Only `name` and `job` are required.

    For the command:
        name: What its results are called, such as "pg19" or "probe layers".
        job: Makes the job, from the options and the first model that is evaluated.
        options: A frozen dataclass of `setting` fields, each of which becomes a flag. With a `limit` among
            them, a study's smoke test evaluates only a few items.
        description: The text of `--help`, which should end with an example.
        intervention: The help of `--intervention`, such as `options.INTERVENTION_HELP`. Without it there is
            no such flag. Give it only if the job applies the subject's intervention, as the scoring methods
            of `Subject` do: otherwise plain figures would be labelled as perturbed ones.
        precision: The default of `--precision`.
        takes_transformers: Whether it also runs on a transformers model, and so on a study's baselines. Its
            job must then use only the subject's tokenizer and methods, and not its `model`.
        takes_video: Whether a transformers model is opened as a `VideoSubject`, which answers prompts about
            clips. One of a family that is not a video model's is then refused.

    For the report:
        title: The heading of its section, or a function that gives it for a result. By default the name.
        measures: Yields the figures of a result on which two models are paired. Without any, the report
            shows the tables of each result.
        measure_keys: Lists the keys that those measures may have, so that a study can refuse a misspelt
            primary measure before it trains. None means that only a result can tell.
        report: The command that writes the report of a study with this evaluator.
        pairs_across_tokenizers: Whether a result's items are the same text under any tokenizer, and its
            measures are not per token. Other results are paired only under one tokenizer.

    For `fetch` and studies:
        downloads: Lists what the job would download.
        data_options: The options that name the files which it scores. A study checks that they exist and are
            not among its training text, and evaluates again when they change.
        file_options: The options that name any other files which it reads.
        linked_files: Lists the files, folders or globs that it reaches only through those files.
        is_scored: Whether a file under `data_options` is scored, where a folder may also hold others.
        documents: Gives the text that it scores, for a study to look for among its training tokens.
        suits: Whether it has anything to measure on a model. A study leaves it out on the others.
        study_data: What a study gives it as `--data` by default: its held-out books, or its streams.
    """

    name: str
    job: Callable[[Options, Subject], Job[Any]]
    options: type[Options] = NoOptions  # type: ignore[assignment]
    description: str = ""
    intervention: str | None = None
    precision: Precision = "auto"
    takes_transformers: bool = False
    takes_video: bool = False

    title: str | Callable[[Evaluation], str] | None = None
    measures: Callable[[Evaluation], Iterable[tuple[Measure, Sample]]] = lambda _evaluation: ()
    measure_keys: Callable[[Options], Sequence[str] | None] = lambda _options: None
    report: tuple[str, ...] = ("compare",)
    pairs_across_tokenizers: Callable[[Evaluation], bool] = lambda _evaluation: False

    downloads: Callable[[Options], Sequence[Download]] = lambda _options: []
    data_options: tuple[str, ...] = ("data",)
    file_options: tuple[str, ...] = ()
    linked_files: Callable[[Options], Iterable[str | Path]] = lambda _options: ()
    is_scored: Callable[[Path], bool] = lambda _path: True
    documents: Callable[[Options], Corpus | None] = lambda _options: None
    suits: Callable[[ModelConfig], bool] = lambda _config: True
    study_data: Literal["books", "streams"] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.options, type) and is_dataclass(self.options)):
            raise UserError(f"The options of {self.name} must be a dataclass, and not an instance of one.")
        settings = self.settings
        for name in (field.name for field in fields(self.options)):
            option = f"The option {name} of {self.name}"
            if name not in settings:
                raise UserError(f'{option} has no help. Declare it with setting(default, "Help.").')
            if name in (*SHARED_FLAGS, "checkpoint", "json", "help", "command", "ranks", "held_out"):
                raise UserError(f"{option} has a name that every evaluator already uses. Rename it.")
            if settings[name].default is True:
                raise UserError(f"{option} is true by default, and a flag can only switch it on. Invert it.")

    @property
    def settings(self) -> dict[str, Setting]:
        """Its own options, by name."""
        return list_settings(cast(type, self.options))

    @property
    def takes_limit(self) -> bool:
        return "limit" in self.settings

    def list_flags(self) -> dict[str, Setting]:
        """List its own flags, and then those that evaluators share."""
        flags = self.settings | SHARED_FLAGS
        flags["precision"] = replace(flags["precision"], default=self.precision)
        if self.intervention is None:
            del flags["intervention"]
        else:
            flags["intervention"] = replace(flags["intervention"], help=self.intervention)
        return flags

    def parse_flags(self, flags: Mapping[str, Any]) -> tuple[Options, SubjectOptions]:
        """Check flags, given as text or as Python values, and type them. None stands for the default."""
        known, values = self.list_flags(), {"precision": self.precision}
        for name, value in flags.items():
            check_known(name, known, "--")
            if value is not None:
                values[name] = parse_value(f"--{name}", known[name].type, value, **known[name].bounds)
        if missing := [name for name, flag in known.items() if flag.default is ... and name not in values]:
            raise UserError(f"--{missing[0]} is required. {known[missing[0]].help}")

        def build(kind: type) -> Any:
            return build_config(kind, {name: values[name] for name in list_settings(kind) if name in values})

        return build(self.options), build(SubjectOptions)

    def inputs(self, options: Options) -> dict[str, list[str]]:
        """List the files, folders, globs and hub names that the options give, by option."""
        found = {}
        for name in (*self.data_options, *self.file_options):
            if value := getattr(options, name, None):
                found[name] = [str(place) for place in (value if isinstance(value, tuple) else [value])]
        return found

    def scored_inputs(self, options: Options) -> list[str]:
        """List those of the inputs that hold what is scored."""
        inputs = self.inputs(options)
        return [place for name in self.data_options for place in inputs.get(name, ())]

    def get_title(self, evaluation: Evaluation) -> str:
        return self.title(evaluation) if callable(self.title) else self.title or self.name.capitalize()


def list_files(place: str, pattern: str = "*") -> list[Path]:
    """List a file, the files that a glob matches, or those under a folder whose names match `pattern`."""
    path = Path(place).expanduser()
    if path.is_file():
        return [path]
    found = glob_paths(f"**/{pattern}", path) if path.is_dir() else glob_paths(str(path))
    return [each for each in found if each.is_file() and "__pycache__" not in each.parts]

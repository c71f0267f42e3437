"""Making a folder a study's, after checking that what it holds belongs to that study."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from trapezia.data.dataset import is_prepared
from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.files import Format, write_text
from trapezia.models.loading import locate
from trapezia.models.own_mixers import own_mixer
from trapezia.runs import RunFolder
from trapezia.train import provenance
from trapezia.train.config import TrainConfig
from trapezia.train.corpus import feed_of, open_sampler, with_room_for_media
from trapezia.train.initial import with_source_model
from trapezia.train.media import recipe_for, with_media
from trapezia.train.study.config import Study
from trapezia.train.study.folder import StudyFolder
from trapezia.train.study.sample import is_sampled, sample_text
from trapezia.train.study.steps import Step

DESCRIPTION = Format("trapezia.study", 1)
NOT_DEFINING = ("parts", "books")  # These leave the tokens as they are.


def open_study(study: Study, steps: Sequence[Step], folder: StudyFolder) -> None:
    """Write the sample and the list of steps. The caller holds the folder's lock."""
    texts = sample_text(study.data) if is_sampled(study.data) else ()
    data = {key: value for key, value in asdict(study.data).items() if key not in NOT_DEFINING}
    data["sources"] = f"text {fingerprint(texts)}" if texts else " ".join(study.data.sources)
    data |= {key: list(data[key]) for key in ("clips", "held_out_clips")}  # as JSON gives them back
    if folder.description.is_file():
        _check_same_data(folder, data)
        if steps[-1].is_smoke(folder):
            rest = [step for step in read_steps(folder) if not step.is_smoke(folder)]
            steps = list({step.name: step for step in [*steps, *rest]}.values())
    else:
        _check_unused(folder)
    listed = [asdict(step) for step in steps]
    DESCRIPTION.write(folder.description, {"folder": str(folder.path), "data": data, "steps": listed})
    for path, text in zip((folder.sample, folder.held_out), texts, strict=False):
        if text and not (path.is_file() and path.read_text(encoding="utf-8") == text):
            write_text(path, text)
    folder.logs.mkdir(exist_ok=True)


def read_steps(folder: StudyFolder) -> list[Step]:
    if not folder.description.is_file():
        raise UserError(f"{folder.path} holds no study. Name a folder that `trapezia study --out` wrote.")
    names = {field.name for field in fields(Step)}
    stored = DESCRIPTION.read(folder.description)
    steps = [Step(**{name: step[name] for name in names & step.keys()}) for step in stored["steps"]]

    def here(text: str) -> str:
        return text.replace(stored["folder"], str(folder.path))

    return [replace(step, command=[*map(here, step.command)], output=here(step.output)) for step in steps]


def check_run(config: TrainConfig, run: RunFolder, folder: StudyFolder) -> None:
    """Refuse now what training would refuse after its wait in the queue."""
    path = Path(config.data.path or "")
    is_own = path.is_relative_to(folder.data) or path.is_relative_to(folder.smoke.data)
    is_unmade = config.task.name or (is_own and not is_prepared(str(config.data.path)))
    config = config if is_unmade else with_room_for_media(config)
    sampler = None if is_unmade else open_sampler(config)
    earlier = provenance.read_earlier(run)
    if earlier or not config.init_from or _has_model(config.init_from):
        settled = with_source_model(config, earlier.config.model if earlier else None)
        if sampler is not None and earlier is None:
            settled = with_media(settled, feed_of(sampler))
            recipe_for(settled, feed_of(sampler), None)
        if settled.model.has_own_mixer:
            own_mixer(settled.model)
    if earlier is None:
        return
    before = earlier.config.model
    model = provenance.with_sizes_of(config.model, before)
    config = replace(provenance.inherit(config, earlier), model=before if config.init_from else model)
    data = earlier.provenance["data_fingerprint"] if sampler is None else sampler.fingerprint
    try:
        provenance.check_same_run(run, config, data, earlier)
    except UserError as error:
        cause = str(error).rpartition(". ")[0]  # The advice is for one run, not for a study.
        raise UserError(f"{cause}. Undo the change, delete that folder, or choose another --out.") from error


def _has_model(source: str) -> bool:
    """Not if it is on the hub, or is a run that has yet to save."""
    try:
        return Path(source).expanduser().exists() and locate(source).is_dir()
    except UserError:
        return False


def _check_same_data(folder: StudyFolder, data: dict[str, Any]) -> None:
    before = DESCRIPTION.read(folder.description)["data"]
    changed = [key for key in data if before.get(key, data[key]) != data[key]]
    made = [path for path in (folder.tokenizer, folder.data, folder.runs, folder.smoke.data) if path.exists()]
    if changed and (made := [path for path in made if path.is_file() or any(path.iterdir())]):
        key = changed[0]
        raise UserError(
            f"{folder.path} holds a study of other data: data.{key} is {before[key]} there and {data[key]} "
            f"here. Choose another --out, or delete {', '.join(map(str, made))}."
        )


def _check_unused(folder: StudyFolder) -> None:
    written = (
        *(folder.sample.parent, folder.tokenizer, folder.data, folder.runs, folder.smoke.path),
        *(folder.records, folder.submissions, *folder.path.glob("report.*")),
    )
    if taken := [path for path in written if path.exists()]:
        raise UserError(
            f"{folder.path} is not a study, and one would write to {taken[0]}. Choose another --out."
        )

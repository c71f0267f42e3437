"""What a study's branches need of their trunk. Jobs import this module before they start, without torch."""

from dataclasses import replace
from pathlib import Path

from trapezia.errors import UserError
from trapezia.files import write_text
from trapezia.runs import DIVERGED, RunFolder, parse_step
from trapezia.study.steps import Action, Train
from trapezia.train.config import TrainConfig, load_config, to_yaml
from trapezia.train.schedule import is_due


def check_branch_step(trunk: TrainConfig, step: int) -> None:
    """Refuse a step whose checkpoint the trunk would not write, or would prune before a branch starts."""
    if step > trunk.steps:
        raise UserError(
            f"branch_at is {step:,}, and the trunk ends at step {trunk.steps:,}.", "Raise trunk.steps."
        )
    if step < trunk.steps and not is_due(step, trunk.checkpoint.milestone_every):
        raise UserError(
            f"branch_at is {step:,}, and the trunk does not keep that checkpoint.",
            "Set trunk.checkpoint.milestone_every to a number that divides every branch_at.",
        )


def require_branch_point(branch: Train) -> None:
    """Refuse a new branch from a step that its trunk has passed without keeping it."""
    if not (found := find_trunk(branch)) or branch.run.exists():
        return
    trunk, step = found
    kept = trunk.checkpoint_steps()
    if step not in kept and (trunk.finished.is_file() or step < max(kept, default=0)):
        raise UserError(
            f"{trunk.path} has no checkpoint of step {step:,} for {branch.run.path} to branch from.",
            f"Branch at a step that it has ({', '.join(map(str, kept))}), or delete it to train it again.",
        )


def inherit_divergence(action: Action | None) -> None:
    """Record a new branch of a diverged trunk as diverged, so that selections and reports count it."""
    if not isinstance(action, Train) or not (found := find_trunk(action)):
        return
    (trunk, _), run = found, action.run
    if run.checkpoint_steps() or run.diverged.is_file() or not (reason := trunk.divergence()):
        return
    from trapezia.train.provenance import RUN  # It imports torch.

    # The resolved settings are the trunk's, so that a report takes it for one more seed of its arm.
    source = load_config(trunk.config)
    config = replace(
        action.config, model=source.model, precision=source.precision, deepspeed=source.deepspeed
    )
    RUN.write(run.provenance, {"attempts": []})
    write_text(run.config, to_yaml(config))
    DIVERGED.write(run.diverged, {"step": 0, "reason": f"Its trunk has diverged. {reason}"})


def find_trunk(training: Train) -> tuple[RunFolder, int] | None:
    """Give the run and the step of the checkpoint that a training branches from."""
    checkpoint = Path(training.settings.get("branch_from") or "")
    step = parse_step(checkpoint)
    return None if step is None else (RunFolder(checkpoint.parent.parent), step)

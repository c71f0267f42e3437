"""Stage a study's corpus, tokenizer and evaluation data, for compute nodes that have no network.

Run it on a login node, with the HF_HOME that the jobs will see. It continues where it stopped.

Example:
  trapezia fetch --config paper
"""

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.studies import add_study_flags, folder_of, parsed, study_of
from trapezia.console import log
from trapezia.errors import UserError
from trapezia.tables import Table


def configure(parser: ArgumentParser) -> None:
    add_study_flags(parser)
    parser.add_argument(
        "--check", action="store_true", help="Download nothing; exit with 1 if any is missing."
    )


def run(args: Namespace) -> Result:
    from trapezia.data.hub import is_offline
    from trapezia.study.commands import steps_of
    from trapezia.study.inputs import downloads

    study = study_of(args)
    needed = downloads(study.data, parsed(steps_of(study, folder_of("study"))))
    states, faults, cause = {}, [], None
    for number, download in enumerate(needed, start=1):
        states[download.name] = "staged" if download.is_staged() else "missing"
        if states[download.name] == "missing" and not args.check:
            log(f"[{number}/{len(needed)}] {download.name}")
            try:
                download.stage()
                states[download.name] = "fetched"
            except UserError as error:
                if is_offline():
                    message = f"HF_HUB_OFFLINE is set, so {download.name} cannot be fetched. Unset it."
                    raise UserError(message) from error
                # One gated data set should not hold up the rest.
                log(f"    {error}")
                faults.append(f"{download.name}: {error}")
                cause = error
    if faults:
        raise UserError(f"{len(faults)} of {len(needed)} could not be staged. {faults[0]}") from cause
    shown = Table("", ("what", "state"), list(states.items())) if states else "The study downloads nothing."
    return Result({"downloads": states}, [shown], status=int("missing" in states.values()))

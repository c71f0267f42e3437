"""Measure Aperture's algebraic claims, beside the published figures. Exits with 1 if one does not hold.

Example:
  trapezia aperture audit
"""

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.errors import UserError
from trapezia.eval.audit.checks import table_of


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="Draws the supports and the mixers' weights.")


def run(args: Namespace) -> Result:
    if args.seed < 0:
        raise UserError(f"--seed is {args.seed}, and must not be negative.")

    import numpy as np

    from trapezia.eval.audit.centres import centre_checks
    from trapezia.eval.audit.merging import merging_checks
    from trapezia.eval.audit.mixers import cost_checks, mixer_checks

    random = np.random.default_rng(args.seed)
    checks = [*merging_checks(random), *centre_checks(random), *mixer_checks(random), *cost_checks()]
    holds = all(check.holds for check in checks)
    data = {"seed": args.seed, "holds": holds, "checks": {check.key: check.record() for check in checks}}
    return Result(data, [table_of(checks)], status=0 if holds else 1)

"""A study trains every arm with every seed, evaluates each run, and writes one report.

    from trapezia.study.config import load_study
    from trapezia.study.local import run_study

    result = run_study(load_study("tiny", {"seeds": [1, 2]}), "runs/tiny")

`config` reads the study's file, and `runs` expands it into runs. `planning` turns those into `steps`, each of
which is one command. `preflight` checks the steps against the study's `folder`, its `inputs` and its
`held_out` text. Then `local` runs them on this machine, or `trapezia.slurm` submits them, and `status` says
how far they have come. `effects` refuses what would change no run, and `smoke` shortens runs for the smoke
test. `tuning` chooses among an arm's candidates, `trunks` guards the runs that branch, `stacks` merges the
steps of runs that can train together, and `costs` estimates what a study will take. `baselines` adds
pretrained models, and a study without arms has only those.
"""

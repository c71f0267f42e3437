"""Run a study, or a single command, as Slurm jobs that continue until their work is finished.

On the login node, `submit` turns the steps of a study into the job `scripts` that suit a `site`. In each job
the `supervisor` runs the command, and uses its `allocation` to come back after a stop or a crash. Both sides
call Slurm through `client`.
"""

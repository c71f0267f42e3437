#!/bin/bash
#SBATCH --job-name=evaluate
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --open-mode=append
#SBATCH --requeue

# Takes an evaluator or a probe, with its arguments. Submit it with trapezia's environment active:
#
#   sbatch slurm/evaluate.sbatch eval pg19 runs/rotary
#   sbatch --ntasks-per-node=4 --gpus-per-node=4 slurm/evaluate.sbatch probe layers runs/rotary
#
# The tasks share the items, and finished items are kept when the job is requeued.

unset SRUN_CPUS_PER_TASK OMP_NUM_THREADS MKL_NUM_THREADS  # the submitting shell's
exec python -m trapezia.slurm "$@"

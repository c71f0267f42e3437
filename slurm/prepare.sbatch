#!/bin/bash
#SBATCH --job-name=prepare
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --open-mode=append
#SBATCH --requeue

# Takes the arguments of `trapezia prepare`. Submit it with trapezia's environment active.
# As an array from 0, each task prepares one part, and a job without --array then joins them:
#
#   set -- fineweb-edu --tokenizer meta-llama/Llama-3.1-8B --out sets/edu
#   parts=$(sbatch --parsable --array=0-31 slurm/prepare.sbatch "$@")
#   sbatch --dependency="afterok:$parts" slurm/prepare.sbatch "$@"

unset SRUN_CPUS_PER_TASK OMP_NUM_THREADS MKL_NUM_THREADS  # the submitting shell's
if [ -n "$SLURM_ARRAY_TASK_ID" ]; then
  set -- "$@" --part "$SLURM_ARRAY_TASK_ID/$((SLURM_ARRAY_TASK_MAX + 1))"
fi
exec python -m trapezia.slurm prepare "$@"

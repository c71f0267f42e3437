#!/bin/bash
#SBATCH --job-name=pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=256G
#SBATCH --time=24:00:00
#SBATCH --open-mode=append
#SBATCH --requeue

# Takes the arguments of `trapezia train`. Submit it with trapezia's environment active:
#
#   sbatch slurm/pretrain.sbatch --config 187m --data.path sets/edu --run_dir runs/rotary
#
# One task runs on each GPU. The run saves before the time limit and when it is pre-empted, and
# the job comes back until the run is finished.

unset SRUN_CPUS_PER_TASK OMP_NUM_THREADS MKL_NUM_THREADS  # the submitting shell's
exec python -m trapezia.slurm train "$@"

#!/bin/bash
# One run of a sweep for each task of a Slurm array. `troupe sweep … --list` checks the runs and numbers them.
#   sbatch --array=0-11 [SLURM-OPTIONS] deploy/sweep.sbatch SWEEP-OPTIONS
# A run saves five minutes before its time limit. The same command then resumes it, and skips those that finished.
# TROUPE names the binary.
#SBATCH --job-name=troupe-sweep
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --output=troupe-%A-%a.log
exec "${TROUPE:-troupe}" sweep --only "${SLURM_ARRAY_TASK_ID:?submit this with sbatch --array=0-N}" "$@"

#!/bin/bash
# A run that may outlast its time limit: it saves five minutes before, requeues itself and resumes.
#   sbatch [SLURM-OPTIONS] deploy/train.sbatch OUT [TRAIN-OPTIONS]
# TROUPE names the binary. LAUNCH replaces the launcher, as in "srun --mpi=pmi2" for MPICH, or "mpiexec".
#SBATCH --job-name=troupe
#SBATCH --nodes=1
#SBATCH --ntasks=8
#SBATCH --gres=gpu:1
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=troupe-%j.log
#SBATCH --open-mode=append
set -u
out=${1:?usage: sbatch train.sbatch OUT [TRAIN-OPTIONS]}
shift

# Unbound, the learner's threads can use the cores of actors that wait for it.
${LAUNCH:-srun --mpi=pmix --cpu-bind=none} "${TROUPE:-troupe}" train --out "$out" "$@" &
launcher=$! warned=no
trap 'warned=yes; kill -USR1 $launcher' USR1
wait $launcher
code=$?
# The signal cuts the first wait short.
if [[ $warned == yes ]]; then
    wait $launcher
    code=$?
fi

status=$(sed -n 's/.*"status": *"\([a-z]*\)".*/\1/p' "$out/summary.json")
echo "troupe: job $SLURM_JOB_ID leaves $out ${status:-unstarted}"
case $status/$warned in
    stopped/yes) scontrol requeue "$SLURM_JOB_ID" ;;
    # If this launch was refused, the summary is an earlier one's.
    finished/* | solved/* | stopped/no) exit "$code" ;;
    *) exit 1 ;;
esac

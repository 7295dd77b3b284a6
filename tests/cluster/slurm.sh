#!/bin/bash
# Trains on a one-node Slurm of its own, whose GPU is the test double. It needs root, and $TROUPE built against Open MPI.
# shellcheck source=tests/cluster/lib.sh
source "$(dirname "$0")/lib.sh"
need_root
begin
python=$cache/venv/bin/python
if [[ ${1:-} != isolated ]]; then
    need_debian g++ iproute2 jq libpmix-dev munge python3-venv slurm-client slurmctld slurmd
    if ! "$python" -c 'import gymnasium' 2>/dev/null; then
        python3 -m venv "$cache/venv"
        run pip 600 "$python" -m pip install gymnasium
    fi
    isolate
    exit
fi

settle
hostname node
printf '127.0.0.1 localhost\n%s node\n' "$here" >hosts
mount --bind hosts /etc/hosts
mkdir /run/munge state spool
mknod gpu0 c 1 3
export SLURM_CONF=$work/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=node
SlurmUser=root
# A requeued job waits for its old credential to expire.
AuthInfo=cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node CPUs=8 Gres=gpu:1
PartitionName=all Nodes=node Default=YES
END
echo "Name=gpu File=$work/gpu0" >gres.conf
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --foreground --force --key-file munge.key --seed-file munge.seed >munged.log 2>&1 &
await 30 munged munge -n
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
is_idle() { [[ $(sinfo -h -o %t) == idle ]]; }
await 60 "the node" is_idle

run pmix 300 srun --mpi=pmix -n 4 "$TROUPE" "${cartpole[@]}" --out pmix
solved_by_three pmix
holds pmix/placement.json '.launcher == "srun"'
run local 300 "$TROUPE" "${cartpole[@]}" --out local
same_weights pmix local
ok "solved under srun --mpi=pmix, with three actors and the weights of a local run"

refused plain 'srun --mpi=pmix' srun -n 4 "$TROUPE"
ok "a plain srun is refused, with one message"

# `script` gives srun the terminal that --pty needs. As with a typed command, only the first task's shell runs it.
run pty 300 script -qec "srun -n 4 --pty bash -c '((SLURM_PROCID == 0)) || exit 0; $TROUPE ${cartpole[*]} --out pty; \
    srun --overlap --mpi=pmix -n 4 $TROUPE ${cartpole[*]} --out nested'" /dev/null
holds pty/placement.json '.launcher == "none"'
same_weights pty local
solved_by_three nested
ok "a shell from srun --pty trains with local actors, or starts a step of its own"

run double 120 "$root/tests/fake-cuda/build.sh" "$work/double"
LD_LIBRARY_PATH=$work/double FAKE_GPU_LOG=$work/calls.log \
    run gpu 300 srun --mpi=pmix -n 4 --gres=gpu:1 "$TROUPE" train --steps 2000 --out gpu
holds gpu/summary.json '.status == "finished" and .device == "cuda:0"'
opened=$(awk '$2 != "cuInit" { print $1 }' calls.log | sort -u | paste -sd ,)
holds gpu/placement.json "[.ranks[] | select(.gpu_uuid) | [.role, .pid]] == [[\"learner\", $opened]]"
ok "one rank gets the double's GPU, and no other process opens a context"

sweep=(--seeds 0-1 --grid "train.lr=1e-3,3e-3" --steps 20k --device cpu --out study)
last=$(($("$TROUPE" sweep "${sweep[@]}" --list | wc -l) - 1))
run array 300 sbatch --wait --array="0-$last" --cpus-per-task=4 --gres=none "$root/deploy/sweep.sbatch" "${sweep[@]}"
"$TROUPE" report study --json >report.json
holds report.json '[.groups[] | [.count, .unfinished]] == [[2, 0], [2, 0]]'
ok "deploy/sweep.sbatch trains a sweep as an array"

# Slurm looks at time limits twice a minute, so this signal comes 15 to 45 s into the job.
job=$(sbatch --parsable --ntasks=4 --time=2 --signal=B:USR1@75 "$root/deploy/train.sbatch" long --python "$python" \
    --env "$root/tests/cluster/slow_env.py:Slow" --envs 6 --set rollout.length=32 --steps 19200)
await 150 "the job to stop" grep -q 'leaves long' "troupe-$job.log"
holds long/summary.json '.status == "stopped" and .steps > 0 and .steps < 19200'
stopped_at=$(jq .steps long/summary.json)
has_ended() { scontrol show job "$job" >job.log && ! grep -Eq 'JobState=(PENDING|RUNNING|COMPLETING)' job.log; }
await 300 "the job to end" has_ended
grep -q 'JobState=COMPLETED' job.log || fail "the job did not complete"
grep -q 'Restarts=1 ' job.log || fail "the job was not requeued exactly once"
grep -qi 'resum' "troupe-$job.log" || fail "the job did not resume"
holds long/summary.json '.status == "finished" and .steps == 19200'
jq -s 'map(.step)' long/metrics.jsonl >steps.json
holds steps.json ". == unique and any(. == $stopped_at)"
ok "deploy/train.sbatch saves at step $stopped_at on its signal, requeues, resumes and finishes"

# The folder's summary says `finished`, which must not hide that this launch is refused.
job=$(sbatch --parsable --ntasks=4 "$root/deploy/train.sbatch" long --env Acrobot-v1)
await 120 "the refused job to end" has_ended
grep -q 'JobState=FAILED' job.log || fail "a refused job did not fail"
grep -q 'Restarts=0 ' job.log || fail "a refused job was requeued"
ok "a refused job fails, and is not requeued"

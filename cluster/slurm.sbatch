#!/usr/bin/env bash
# Works through raytrain's queue inside a Slurm allocation, and requeues itself while runs are left.
#
#   sbatch [SLURM OPTIONS] cluster/slurm.sbatch [SPEC]...
#
# `raytrain` and `ray` must be on the PATH. cluster/README.md has the variables that it reads.
#SBATCH --job-name=raytrain
#SBATCH --time=4:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SQLite is not safe on NFS, so the home is on the node's own disk, and the archive carries the state.
export RAYTRAIN_ARCHIVE=${RAYTRAIN_ARCHIVE:-$SLURM_SUBMIT_DIR/raytrain-archive}
scratch=${RAYTRAIN_SCRATCH:-${SLURM_TMPDIR:-/tmp}}/raytrain-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
export RAYTRAIN_HOME=$scratch/home RAYTRAIN_NODE_CACHE=$scratch/node XDG_CONFIG_DIRS=$scratch
unset RAYTRAIN_URL RAYTRAIN_TOKEN
mkdir -m 700 "$scratch"

# Two services must never write to one archive.
if [[ $RAYTRAIN_ARCHIVE != *://* ]]; then
  mkdir -p "$RAYTRAIN_ARCHIVE"
  holder=$(cat "$RAYTRAIN_ARCHIVE.job" 2>/dev/null || true)
  if [[ -n $holder && $holder != "$SLURM_JOB_ID" && -n $(squeue -h -t R,CG -j "$holder" 2>/dev/null) ]]; then
    echo "Job $holder is using $RAYTRAIN_ARCHIVE. Submit with --dependency=singleton to follow it." >&2
    exit 1
  fi
  echo "$SLURM_JOB_ID" >"$RAYTRAIN_ARCHIVE.job"
fi

# Run on each node. Slurm lists that node's GPUs in CUDA_VISIBLE_DEVICES.
read_allocation() {
  cpus=$SLURM_CPUS_ON_NODE
  gpus=$(awk -F, '{print $0 == "NoDevFiles" ? 0 : NF}' <<<"${CUDA_VISIBLE_DEVICES:-}")
  megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus + ${SLURM_MEM_PER_GPU:-0} * gpus))}
  export RAYTRAIN_NODE_MEMORY=$((megabytes * 1024 * 1024))
}

start_ray() {
  read_allocation
  # With this file in its home, Ray asks no cloud's metadata address who hosts it.
  (umask 077 && mkdir -p "$scratch")
  echo '{}' >"$scratch/ray_bootstrap_config.yaml"
  export RAYTRAIN_USER_HOME=$HOME PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
  export RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ # or it would report that its reports are off
  HOME=$scratch exec ray start --block --num-cpus="$cpus" --num-gpus="$gpus" --object-store-memory=536870912 \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "$@"
}

on_the_other_nodes() {
  local others=$((SLURM_JOB_NUM_NODES - 1)) their_gpus=()
  # With --gpus, a step would ask for the job's total, [TYPE:]COUNT, and the other nodes have only their part.
  if [[ ${SLURM_GPUS:-} =~ ^([^,]*:)?([0-9]+)$ ]]; then
    read_allocation
    their_gpus=(--gpus="${BASH_REMATCH[1]}$((BASH_REMATCH[2] - gpus))")
  fi
  exec srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
    --cpus-per-task="$SLURM_CPUS_PER_TASK" "${their_gpus[@]}" "$@"
}

start_cluster() {
  local port=$((20000 + SLURM_JOB_ID % 10000))
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
  export RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO=0 scratch
  export -f read_allocation start_ray
  address=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'):$port
  start_ray --head --port="$port" --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID" &
  ray_processes+=($!)
  for _ in {1..120}; do
    (: <>"/dev/tcp/${address%:*}/$port") 2>/dev/null && break
    sleep 1
  done
  on_the_other_nodes bash -c 'start_ray "$@"' bash --address="$address" &
  ray_processes+=($!)
}

count_nodes() {
  raytrain status --json | grep -c '"device": "cpu"'
}

finish() {
  raytrain down >/dev/null || true
  for process in "${ray_processes[@]}"; do
    kill "$process" 2>/dev/null || true
  done
}

ray_processes=() is_time_up=
trap finish EXIT
trap 'is_time_up=1' USR1
trap 'exit 143' TERM # scancel, or a preemption: runs checkpoint in the time that Slurm leaves them

if ((SLURM_JOB_NUM_NODES > 1)); then
  start_cluster
  raytrain up --ray-address "$address"
  # A spec is refused if it asks for more nodes than have joined.
  for _ in {1..120}; do
    (($(count_nodes) >= SLURM_JOB_NUM_NODES)) && break
    sleep 1
  done
else
  read_allocation
  raytrain up --cpus "$cpus" --gpus "$gpus"
fi
echo "To use it: srun --jobid $SLURM_JOB_ID --overlap -w $SLURMD_NODENAME env RAYTRAIN_HOME=$RAYTRAIN_HOME raytrain status"

# The key makes each spec one run, however often this job starts.
code=0 number=0
for spec in "$@"; do
  raytrain submit "$spec" --request-key "slurm-$SLURM_JOB_ID-$((++number))" || code=$?
done

raytrain wait --all &
waiting=$!
while [[ -z $is_time_up ]] && kill -0 "$waiting" 2>/dev/null; do
  sleep 1
done
if kill "$waiting" 2>/dev/null; then
  is_time_up=1
elif ! wait "$waiting"; then
  code=1
fi

# A command cannot checkpoint, and the allocation's end would kill it unrecorded.
stopped=$(raytrain down --end-commands --json)
raytrain ls
if [[ $stopped != *'"pending_runs": 0'* ]]; then
  echo "The archive lacks the newest state. It is in $RAYTRAIN_HOME on $SLURMD_NODENAME." >&2
  exit 1
fi
left=$(raytrain ls --state preparing --state queued --state running --csv | wc -l)
trap - EXIT
finish
rm -rf "$scratch"
if [[ -n $is_time_up ]] && ((left > 1)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"

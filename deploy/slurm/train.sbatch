#!/usr/bin/env bash
#SBATCH --job-name=dyncp
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#
# A service that lives as long as the job, on its first node, and the trainer on every node:
#   sbatch train.sbatch DATASET CHECKPOINTS --model MODEL --bf16 --train-iters 10000 ...
# Ten minutes before the time limit, and when pre-empted, the ranks save and exit. A requeued job,
# or the same command again, resumes from the newest checkpoint.
set -euo pipefail

dataset=${1:?give the dataset}
checkpoints=${2:?give a checkpoint folder that all nodes share}
shift 2

head_node=$(hostname) # Slurm runs this script on the first node
port=${SCHEDULER_PORT:-50051}
# Other users can reach the node. Slurm passes the environment on, and `ps` does not show it.
DYNCP_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export DYNCP_TOKEN
# After a signal, torchrun would give the ranks only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570

mkdir -p "$checkpoints"
(umask 077 && echo "$DYNCP_TOKEN" >"$checkpoints/token")
echo "stats: dyncp stats --scheduler-addr $head_node:$port --scheduler-token-file $checkpoints/token"

log=$checkpoints/service.log
: >"$log"
# If SIGTERM reaches the service too, it goes on feeding the ranks while they save.
dyncp serve "$dataset" --listen "0.0.0.0:$port" --drain-seconds 600 >>"$log" 2>&1 &
service=$!
trap '{ kill -KILL "$service" && wait "$service"; } 2>/dev/null || true' EXIT

# A first index can take longer than the ranks would wait.
until grep -q 'serve: ready' "$log"; do
    if ! kill -0 "$service" 2>/dev/null; then
        cat "$log" >&2
        exit 1
    fi
    sleep 1
done

# The job ends with this script, so the script must outlast the save.
trap : TERM
srun --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m dyncp.train --scheduler-addr "$head_node:$port" --run-name "$SLURM_JOB_NAME" \
    --save "$checkpoints" --load "$checkpoints" --save-interval 500 --async-save \
    --keep-checkpoints 3 "$@"

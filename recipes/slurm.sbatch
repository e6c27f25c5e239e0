#!/usr/bin/env bash
# Trains on several machines. It takes any training command, and by default pre-trains BART:
#     sbatch recipes/slurm.sbatch pretrain data-bin --arch bert-large
# Five minutes before the time limit the run saves, and the job goes back into the queue.
# sbatch's own options overrule those below. WORKERS is the number on a node, and PORT torchrun's.
#SBATCH --job-name=lmkit
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

(($#)) || set -- pretrain data-bin --arch bart-large --save-interval-updates 1000
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The signal goes to this torchrun's own workers. Given it itself, torchrun would leave them only
# 30 seconds to save.
on_each_node() {
    (trap '' USR1 && exec torchrun "$@") &
    local launcher=$!
    trap 'pkill -USR1 -P "$launcher"; wait "$launcher"; exit 0' USR1
    wait "$launcher"
}
export -f on_each_node

save_and_requeue() {
    kill -USR1 "$step" || true # srun passes it on to each node.
    wait
    scontrol requeue "$SLURM_JOB_ID"
    exit
}

# If a node's workers fail, the other nodes might wait for them for hours.
srun --kill-on-bad-exit bash -c 'on_each_node "$@"' - --nnodes "$SLURM_NNODES" \
    --nproc-per-node "${WORKERS:-gpu}" --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$first_node:${PORT:-29500}" -m -- lmkit_cli "$@" &
step=$!
trap save_and_requeue USR1
wait "$step"

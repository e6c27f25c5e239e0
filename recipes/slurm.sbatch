#!/usr/bin/env bash
# Pre-trains BART on several machines. Submit it from the folder that holds data-bin:
#     sbatch recipes/slurm.sbatch
# Five minutes before the time limit the run saves, and the job goes back into the queue.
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

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

save_and_requeue() {
    # The signal goes to the workers. torchrun would give them only 30 seconds to save.
    pkill -USR1 -u "$USER" -f -- '-u -m lmkit_cli' || true
    wait
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap save_and_requeue USR1

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    -m lmkit_cli pretrain data-bin --arch bart-large --save-interval-updates 1000 &
wait $!

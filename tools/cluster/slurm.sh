#!/bin/bash
# Runs an mpt command on Slurm, with one torchrun on each node:
#   sbatch --nodes=4 tools/cluster/slurm.sh ppo run.yaml parallel.tp=8 output=/shared/runs/first
# With the pyxis plugin, IMAGE=./mpt.sqsh MOUNTS=/shared:/shared runs it in a container, in the working folder.
#SBATCH --job-name=mpt
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM ten minutes before the limit, for the step to end and be saved.
#SBATCH --signal=TERM@600
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
container=()
if [[ -n "${IMAGE:-}" ]]; then
    # pyxis takes a name for a registry's image unless it starts with a dot or a slash.
    if [[ "$IMAGE" != /* && (-f "$IMAGE" || "$IMAGE" == *.sqsh) ]]; then
        IMAGE="$PWD/${IMAGE#./}"
    fi
    # Without this mount, a relative output would be written inside the container, and lost with it.
    mounts="${MOUNTS:-}"
    if [[ "$mounts," != *":$PWD"[,:]* ]]; then
        mounts="${mounts:+$mounts,}$PWD:$PWD"
    fi
    container=(--container-image="$IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
fi
# torchrun otherwise kills its workers 30 s after SIGTERM.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570
# The first node's torchrun holds up to four connections for each rank of the job. srun passes this limit on.
ulimit -Sn "$(ulimit -Hn)"

srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" "${container[@]}" \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    -m mpt "$@"

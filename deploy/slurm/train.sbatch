#!/bin/bash
# From the repository's root: sbatch deploy/slurm/train.sbatch [ARGUMENTS OF train.py]
#SBATCH --job-name=example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
##SBATCH --gpus-per-node=8

export OTEL_TRAIN_FILE_SD=${OTEL_TRAIN_FILE_SD:-/shared/otel-train/targets}
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Without these two options, Slurm may kill the other nodes' exporters when the first node ends.
srun --kill-on-bad-exit=0 --wait=0 deploy/slurm/with-exporter \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend=c10d --rdzv-endpoint="$leader:$((20000 + SLURM_JOB_ID % 10000))" \
  examples/train.py "$@"

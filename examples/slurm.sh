#!/usr/bin/env bash
# Trains on every GPU of several hosts. Activate the environment, and give sbatch the flags of `mcua train`:
#
#     sbatch --nodes=2 --gpus-per-node=4 examples/slurm.sh --config=best --data=images --workdir=runs/first
#
# The data and the run folder must be on a shared file system. Submitting it again resumes the run.
#
#SBATCH --job-name=mcua
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
set -euo pipefail

# Under Slurm, JAX gives a task only the GPU numbered SLURM_LOCALID, unless JAX_LOCAL_DEVICE_IDS lists others.
# Each task makes its own list. In some versions of Slurm, srun does not inherit --cpus-per-task.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 bash -c '
    gpus=${SLURM_GPUS_ON_NODE:?Slurm gave this task no GPU. Pass --gpus-per-node to sbatch.}
    export JAX_LOCAL_DEVICE_IDS=$(seq -s , 0 $((gpus - 1)))
    exec mcua train --multihost "$@"
' mcua "$@"

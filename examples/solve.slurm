#!/usr/bin/env bash
#SBATCH --job-name=fulqrum-gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#
# sbatch examples/solve.slurm FCIDUMP STRINGS, from a checkout on a shared file system.
# One rank runs for each GPU. Five minutes before the time limit, SIGUSR1 makes the ranks write a
# checkpoint. Submitting the job again resumes from it, on any number of nodes.
set -euo pipefail

# Load the cluster's own MPI here, for example: module load openmpi
source .venv/bin/activate

# Without --kill-on-bad-exit, srun leaves the other ranks waiting for one that has died.
srun --kill-on-bad-exit=1 fulqrum-gpu doctor
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" fulqrum-gpu solve \
    --fcidump "$1" --alpha-dets "$2" --checkpoint checkpoint --rdm 2 --out result.npz

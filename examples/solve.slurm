#!/usr/bin/env bash
#SBATCH --job-name=fulqrum-gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#
# sbatch examples/solve.slurm FCIDUMP STRINGS [FLAGS OF SOLVE], from a checkout on a shared file
# system. One rank runs for each GPU. It must see all of its node's GPUs, or NCCL cannot reach its
# peers: so ask for them by node, and not with --gpus-per-task or --gpu-bind.
#
# Five minutes before the time limit, SIGUSR1 makes the ranks write a checkpoint. It is sent once,
# and lost if the solve has not begun. Submitting the job again resumes, on any number of nodes.
set -euo pipefail

# Load the cluster's own MPI here, for example: module load openmpi
source .venv/bin/activate

launch=(
    srun
    --mpi=pmix # for Open MPI; MPICH takes pmi2, and `srun --mpi=list` shows what there is
    --kill-on-bad-exit=1 # or the other ranks are left waiting for one that has died
    --cpus-per-task="$SLURM_CPUS_PER_TASK" # not every srun inherits it
)
"${launch[@]}" fulqrum-gpu doctor
"${launch[@]}" fulqrum-gpu solve --fcidump "$1" --alpha-dets "$2" \
    --checkpoint checkpoint --rdm 2 --out result.npz "${@:3}"

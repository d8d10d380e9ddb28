#!/bin/bash
# Lends one allocation to the service on STABGAP_HOME. See docs/deployment.md.
#   sbatch --gpus=1 deploy/slurm-worker.sh
#SBATCH --job-name=stabgap-worker
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mincpus=4
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec stabgap worker --leave-after 300 "$@"

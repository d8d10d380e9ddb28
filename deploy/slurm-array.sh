#!/bin/bash
# A job for each run of a spec, with no service. See docs/deployment.md.
#   sbatch --array=0-$(($(stabgap train SPEC --count) - 1)) deploy/slurm-array.sh SPEC --out DIR
#SBATCH --job-name=stabgap
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mincpus=4
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm sends the warning signal only to what srun starts. In a job with no GPU, srun would refuse
# a count for each GPU, so it is given the job's total.
unset SLURM_CPUS_PER_GPU
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  stabgap train "$@" --index "${SLURM_ARRAY_TASK_ID:?submit this script with --array}"
status=$?

# Warned of the time limit, it has made a checkpoint. Slurm itself requeues after a preemption.
if ((status == 128 + $(kill -l USR1))); then
  scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"

#!/bin/bash
# Trains a gradhive job with one worker in each task. If Slurm requeues it, it resumes.
#   sbatch examples/slurm/train.sbatch jobs/census examples/census.toml
# The first argument is the job's folder, which all nodes must share. The rest are for `gradhive train`.
#SBATCH --job-name=gradhive
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
job_dir=$1
shift

# Beside the job's folder, and kept, so that `gradhive status` and a requeued job find the same ones.
certificates=${job_dir%/}.tls
# They must be on a disk, so those of a job in S3 or HDFS go in the folder that it was submitted from.
[[ $job_dir != *://* ]] || certificates=$(basename "$certificates")
[[ -d $certificates ]] || gradhive certs "$certificates"

srun gradhive join --train --job-dir "$job_dir" --interface auto --tls-dir "$certificates" -- "$@"

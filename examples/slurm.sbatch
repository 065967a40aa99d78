#!/usr/bin/env bash
# Trains until the run has finished, however many time limits and preemptions that takes:
#
#   sbatch examples/slurm.sbatch CONFIG run_dir=/shared/runs/a [key=value ...]
#
#SBATCH --job-name=jaxresume
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
# Five minutes before the limit, training saves and exits 75. With no "B:" the signal goes to it,
# and not to this script. For more GPUs raise both counts above: JAX takes one GPU for each task.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# srun returns its tasks' highest exit code. So a bug on one host looks like a preemption, since the
# others exit 75 for having lost it, and only this limit ends that loop.
most_restarts=50

# Without the flag, some clusters kill the tasks that are still saving when the first has exited.
srun --kill-on-bad-exit=0 jaxresume train "$@"
code=$?

# Above 128 is death by a signal, which is how the other hosts end when host 0 is lost.
if ((code == 75 || code > 128)); then
    if ((${SLURM_RESTART_COUNT:-0} < most_restarts)); then
        scontrol requeue "$SLURM_JOB_ID" || echo "The job was not requeued. Submit it again." >&2
    else
        echo "Not requeued after $most_restarts restarts. Submit it again if all is well." >&2
    fi
fi
exit "$code"

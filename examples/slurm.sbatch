#!/usr/bin/env bash
# Trains until the run has finished, however many time limits and preemptions that takes:
#
#   sbatch examples/slurm.sbatch CONFIG run_dir=/shared/runs/a [key=value ...]
#
#SBATCH --job-name=jaxresume
# For more GPUs, raise --gpus-per-node and --nodes. Each node's one task uses all of its GPUs.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
# Five minutes before the limit, training saves and exits 75. With no "B:" the signal goes to it,
# and not to this script.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

config=${1:?Give a config, and then any overrides.}
shift
most_requeues=50

# A node can fail, and Slurm can preempt a job, with no time to save. An override of yours wins.
grep -Eqs '^[^#]*\bevery"? *:' "$config" || set -- checkpoint.every=auto "$@"

# At a preemption or a scancel, Slurm signals this shell as well as the tasks. If the shell died,
# the job would end in the middle of the save.
signalled=false
trap 'signalled=true' TERM HUP USR2
trap : USR1

# Without srun's flag, some clusters kill the tasks that are still saving when the first has exited.
# After a crash or a hang, training starts again by itself on these nodes. Your own --restarts wins.
srun --kill-on-bad-exit=0 jaxresume train "$config" --restarts=3 "$@"
code=$?

# Whether to ask for nodes again. Not after 1: training has used up its restarts. srun returns the
# highest code of its tasks, so one that was killed (137, 143), or lost host 0 during a stop (134),
# hides the 75 of the others.
case $code in
75 | 134 | 137 | 143) ;;
*) exit "$code" ;;
esac

if $signalled && squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T | grep -Eq 'CANCEL|COMPLETING'; then
    echo "Slurm is ending the job, so this script does not requeue it." >&2
elif ((${SLURM_RESTART_COUNT:-0} < most_requeues)); then
    scontrol requeue "$SLURM_JOB_ID" || echo "The job was not requeued. Submit it again." >&2
else
    echo "Not requeued after $most_requeues requeues. Submit it again if all is well." >&2
fi
exit "$code"

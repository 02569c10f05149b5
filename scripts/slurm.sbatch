#!/bin/bash
# A batch script to copy and edit. `miles submit` writes one like it. Arguments are those of `miles train`:
#
#   sbatch --nodes=2 scripts/slurm.sbatch qwen3-30b-a3b run.dir=runs/moe
#
#SBATCH --job-name=miles
#SBATCH --time=4:00:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -e

# Slurm runs a copy of this file, so submit it from the checkout, or set MILES_VENV. Run scripts/setup.sh --gpu first.
# shellcheck source=/dev/null
source "${MILES_VENV:-.venv}/bin/activate"

# On every node this runs Ray, and on the first also `miles train` with these arguments.
# For a container, put the options of Pyxis or `apptainer exec --nv IMAGE` before `miles`, and drop the line above.
task=(miles submit --task "$@")
wait_s=420 # Once one task has ended, the others get this long. Keep it above cluster.timeout_s.

# Each start has a new secret for Ray, which is only ever in the environment.
set +x
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
MILES_NODES=$(sinfo --all --noheader --Node --nodes="$SLURM_JOB_NODELIST" --format='%N=%o')
export RAY_AUTH_TOKEN MILES_NODES

srun --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=$wait_s "${task[@]}" &
step=$!
set +e
requeue() { echo "Requeueing job $SLURM_JOB_ID."; scontrol requeue "$SLURM_JOB_ID"; }

# The time limit is near: the run saves, and exits 75.
trap 'kill -USR1 $step' USR1
# Slurm is ending the job. It requeues a preempted one itself, but not one whose save outlasts the time limit.
ending=false
trap 'ending=true; [[ $(squeue --noheader --job="$SLURM_JOB_ID" --format=%r) != TimeLimit ]] || requeue' TERM
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# 143 is a task that was preempted while it started.
if ((status == 75 || status == 143)) && ! $ending; then requeue; fi
exit $status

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

# Each start has a new secret for Ray, which is only ever in the environment.
set +x
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
MILES_NODES=$(sinfo --all --noheader --Node --nodes="$SLURM_JOB_NODELIST" --format='%N=%o')
export RAY_AUTH_TOKEN MILES_NODES

srun --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=60 "${task[@]}" &
step=$!
set +e
ending=false
trap 'kill -USR1 $step' USR1 # The time limit is near: the run saves, and exits 75.
trap 'ending=true' TERM      # Slurm is ending the job, and decides itself whether it comes back.
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

if ((status == 75)) && ! $ending; then
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

#!/usr/bin/env bash
# Submits a config to Slurm, with one process on each GPU node. A job that is preempted, or finds a server or
# its storage unavailable, is requeued and resumes. It inherits this environment, with any keys.
#
#   slurm.sh --nodes=2 --gpus=8 --config=CONFIG --run-dir=DIR [OPTION...] [key=value...]
#
#   --gpus=N        on each node
#   --run-dir=DIR   on a disk that all nodes share. The code and its packages are installed in DIR/launch.
#   --sbatch=FLAG   one more flag for sbatch, such as --sbatch=--time=2-00; may be repeated
#   --check         run the preflight in place of the config
#   --dry-run       print the commands, and run none
set -euo pipefail

if [[ ${1:-} == --inside ]]; then # Slurm runs a copy of this file, so host.sh comes as an argument.
  first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  export STEPWISER_COORDINATOR=$first:$((20000 + SLURM_JOB_ID % 10000)) STEPWISER_HOSTS=$SLURM_JOB_NUM_NODES
  trap : TERM # The hosts may be saving.
  status=0    # They end together with one status, which killing them at once would hide.
  srun --kill-on-bad-exit=0 --wait=120 --cpu-bind=none bash "${@:2}" || status=$?
  if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < 30)); then scontrol requeue "$SLURM_JOB_ID"; fi
  exit "$status"
fi

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus="" flags=()
for word in "$@"; do
  case $word in
    --nodes=*) nodes=${word#*=} ;;
    --gpus=*) gpus=${word#*=} ;;
    --sbatch=*) flags+=("${word#*=}") ;;
    *) job_option "$word" ;;
  esac
done
code=$run_dir/launch
[[ $config == /* || $config == ../* || ! -f $checkout/$config ]] || config=$code/$config
make_job
[[ $gpus ]] || die "--gpus=N is required"
[[ $run_dir == /* ]] || die "--run-dir must be an absolute path, on a disk that all nodes share"

pin_source "$code/source.tar.gz"
[[ -e $code/launch ]] || act tar -xzf "$code/source.tar.gz" -C "$code"
act bash "$code/launch/host.sh" install cuda
# Without PYTHONSAFEPATH, a job submitted from the checkout would import today's code from there.
act env PYTHONSAFEPATH=1 "JAX_COMPILATION_CACHE_DIR=$run_dir/compiled" sbatch --job-name=stepwiser "--nodes=$nodes" \
  --ntasks-per-node=1 "--gpus-per-node=$gpus" --exclusive --mem=0 --requeue --open-mode=append \
  "--output=${run_dir//%/%%}/slurm-%j.log" ${flags[@]+"${flags[@]}"} \
  "$code/launch/slurm.sh" --inside "$code/launch/host.sh" run "${job[@]}"
say "The job holds its nodes until it ends. To end it sooner: scancel JOB_ID"

#!/usr/bin/env bash
# What runs on each host, whoever provisioned it.
#
#   host.sh install tpu|cuda   make .venv, with the versions in pinned.txt; write that file if it is missing
#   host.sh run ARGUMENT...    run stepwiser in the foreground
#   host.sh start ARGUMENT...  run it in the background, where it outlives the connection
#   host.sh status             print "job: " and then running, exit STATUS or none
#   host.sh stop               ask it to save and stop; kill it after a minute
#   host.sh log [LINES]
#
# With STEPWISER_PYTHON set, that interpreter is used as it is, and nothing is installed.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${STEPWISER_PYTHON:-$root/.venv/bin/python}
job=$root/.job

running() {
  [[ -s $job/pid && ! -e $job/status ]] && grep -qsE 'stepwiser_jax|host\.sh' "/proc/$(cat "$job/pid")/cmdline"
}

install() {
  cd "$root"
  touch pinned.txt
  [[ ! ${STEPWISER_PYTHON:-} && ! -e .venv/.ready ]] || return 0
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || ! python3 -m venv --clear .venv; then
    # TPU images come with Python 3.10, which is too old for JAX.
    python3 -m pip install --quiet --upgrade --target .job/uv uv
    rm -rf .venv
    .job/uv/bin/uv venv --quiet --seed --python 3.12 .venv
  fi
  "$python" -m pip install --quiet --constraint pinned.txt ".[$1]"
  [[ -s pinned.txt ]] || "$python" -m pip freeze --exclude stepwiser-jax >pinned.txt
  touch .venv/.ready
}

case ${1:-} in
  install) install "${2:?give the extra: tpu or cuda}" ;;
  run)
    export STEPWISER_HOST=${STEPWISER_HOST:-${SLURM_PROCID:-}}
    exec "$python" -m stepwiser_jax.main "${@:2}"
    ;;
  start)
    running && exit # ssh repeats a command whose connection dropped.
    mkdir -p "$job"
    if [[ -e $job/private/secrets ]]; then # From tpu.sh. They live on in the job's environment alone.
      while IFS= read -r -d '' pair; do export "${pair?}"; done <"$job/private/secrets"
      rm "$job/private/secrets"
    fi
    rm -f "$job/status" "$job/pid"
    setsid nohup bash "$0" supervise "${@:2}" >>"$job/log" 2>&1 </dev/null &
    until running || [[ -e $job/status ]]; do sleep 0.1; done
    ;;
  supervise)
    bash "$0" run "${@:2}" &
    echo $! >"$job/pid"
    status=0
    wait $! || status=$?
    echo "$status" >"$job/status"
    ;;
  status)
    running && echo "job: running" && exit
    [[ ! -e $job/pid || -e $job/status ]] || sleep 1 # It may have ended this instant.
    if [[ -e $job/status ]]; then echo "job: exit $(cat "$job/status")"; else echo "job: none"; fi
    ;;
  stop)
    running && kill -TERM "$(cat "$job/pid")"
    for _ in {1..60}; do running && sleep 1; done
    ! running || kill -KILL "$(cat "$job/pid")"
    sleep 1
    ;;
  log) [[ ! -e $job/log ]] || tr '\r' '\n' <"$job/log" | tail -n "${2:-40}" ;;
  *) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" && exit 2 ;;
esac

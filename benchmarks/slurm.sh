#!/bin/bash
# Run a command against a real, throw-away Slurm cluster on this machine:
#
#     benchmarks/slurm.sh .venv/bin/align submit glm52 --wait
#     NODES=2 benchmarks/slurm.sh .venv/bin/align submit glm52_tp2_sp --nodes 2 --wait
#
# It needs root, and Debian's slurm-wlm, munge and iproute2. The cluster lives in a network namespace that has only
# loopback, since srun listens on every interface it finds. It reads and writes none of the machine's Slurm settings.
set -euo pipefail

if [[ -z ${ALIGN_SLURM_NAMESPACE:-} ]]; then
  ALIGN_SLURM_NAMESPACE=1 exec unshare --net "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves with AI_ADDRCONFIG, to which 127.0.0.1 alone is no network at all

state=$(mktemp -d)
daemons=()
finish() {
  if timeout 5 scancel --quiet --user=root; then
    for _ in {1..50}; do
      [[ -n $(squeue --noheader) ]] || break
      sleep 0.2
    done
  fi
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$state"
}
trap finish EXIT

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=align
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
nodes=${NODES:-1}
for ((node = 1; node <= nodes; node++)); do
  echo "NodeName=n$node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((17000 + node)) CPUs=8" >>"$SLURM_CONF"
done

start() {
  "$@" >>"$state/daemons.log" 2>&1 &
  daemons+=($!)
}
await() {
  local deadline=$((SECONDS + 30))
  while ((SECONDS < deadline)); do
    "$@" && return
    sleep 0.2
  done
  echo "Slurm did not start:" >&2
  tail -n 20 "$state/daemons.log" >&2
  exit 2
}
all_idle() { [[ $(timeout 5 sinfo --noheader --states=idle --format=%D 2>/dev/null) == "$nodes" ]]; }

mungekey --create --keyfile="$state/munge.key"
start munged --foreground --force --socket="$state/munge.socket" --key-file="$state/munge.key" \
  --pid-file="$state/munge.pid" --seed-file="$state/munge.seed"
await test -S "$state/munge.socket"
start slurmctld -D
for ((node = 1; node <= nodes; node++)); do start slurmd -D -N "n$node"; done
await all_idle

"$@"

#!/usr/bin/env bash
# Runs a program under Open MPI on two hosts, which are network namespaces joined by one link and
# to nothing else. They vanish with the job. The last line on standard error gives the bytes that
# crossed the link, both ways together. Exits with 77 where namespaces cannot be made.
# usage: [RATE=1gbit] scripts/two-hosts.sh RANKS_PER_HOST PROGRAM [ARG]...
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
self=$(realpath "$0")
first=10.0.0.1
second=10.0.0.2

unavailable() {
  echo "two-hosts.sh: $1" >&2
  exit 77
}

case ${1:-} in
  --ssh) # How mpirun reaches the second host: --ssh HOST COMMAND...
    exec ip netns exec second unshare --uts sh -c "hostname second; ${*:3}" ;;
  --inside) shift ;;
  *)
    if [ $# -lt 2 ]; then
      sed -n 's/^# usage/usage/p' "$self" >&2
      exit 2
    fi
    isolate=(unshare --net --uts --mount --pid --fork --kill-child --mount-proc)
    [ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
    for tool in ip mpirun; do command -v $tool >/dev/null || unavailable "$tool is missing"; done
    "${isolate[@]}" true || unavailable "namespaces cannot be made here"
    exec "${isolate[@]}" "$self" --inside "$@" ;;
esac

ranks=$1
shift
hostname first
mount -t tmpfs none /run
ip netns add second || unavailable "namespaces cannot be made here"
ip link add name wire type veth peer name wire netns second || unavailable "there is no veth"

# connect ADDRESS [PREFIX]...
connect() {
  "${@:2}" ip link set lo up
  "${@:2}" ip address add "$1/24" dev wire
  "${@:2}" ip link set wire up
  if [ -n "${RATE:-}" ]; then
    "${@:2}" tc qdisc add dev wire root tbf rate "$RATE" burst 128kb latency 200ms ||
      unavailable "the link cannot be slowed"
  fi
}
connect $first
connect $second ip netns exec second

# Neither host knows that the other has the same cores.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
status=0
mpirun --allow-run-as-root --bind-to none -x OMP_NUM_THREADS \
  --host "$first:$ranks,$second:$ranks" -n $((2 * ranks)) \
  --mca plm_rsh_agent "$self --ssh" --mca pml ob1 --mca btl self,vader,tcp \
  --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire --mca rtc ^hwloc \
  --mca mpi_yield_when_idle 1 "$@" || status=$?
awk -F'[: ]+' '$2 == "wire" { printf "bytes between hosts: %.0f\n", $3 + $11 }' /proc/net/dev >&2
exit $status

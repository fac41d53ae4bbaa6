#!/usr/bin/env bash
# Runs a program on two hosts, which are network namespaces joined by one link, `wire`, and to nothing
# else. They vanish with the job. The last line on standard error gives the bytes that crossed the
# link, both ways together. Exits with 77 where namespaces cannot be made, or a launcher is missing.
# usage: [RATE=1gbit] [LAUNCHER='NAME [OPTION]...'] scripts/two-hosts.sh RANKS_PER_HOST PROGRAM [ARG]...
# usage: NAME is mpirun (the default), zerort, variables, torchrun, srun, srun-zerort or srun-torchrun
set -euo pipefail
self=$(realpath "$0")
PATH=$PATH:/usr/sbin:/sbin:${self%/*}/../build/bin
first=10.0.0.1
second=10.0.0.2
read -r -a options <<<"${LAUNCHER:-mpirun}"
launcher=${options[0]}
options=("${options[@]:1}")

unavailable() {
  echo "two-hosts.sh: $1" >&2
  exit 77
}

usage() {
  sed -n 's/^# usage/usage/p' "$self" >&2
  exit 2
}

case ${1:-} in
  --ssh) # How mpirun reaches the second host: --ssh HOST COMMAND...
    exec nsenter --net=/run/netns/second unshare --uts sh -c "hostname second; ${*:3}" ;;
  --inside) shift ;;
  *)
    [ $# -ge 2 ] || usage
    case $launcher in
      variables) tools=() ;;
      mpirun | zerort | torchrun) tools=("$launcher") ;;
      srun | srun-zerort | srun-torchrun) tools=(slurmctld slurmd srun "${launcher#srun-}") ;;
      *) usage ;;
    esac
    isolate=(unshare --net --uts --mount --pid --fork --kill-child --mount-proc)
    [ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
    for tool in ip "${tools[@]}"; do
      command -v "$tool" >/dev/null || unavailable "$tool is missing"
    done
    "${isolate[@]}" true || unavailable "namespaces cannot be made here"
    exec "${isolate[@]}" "$self" --inside "$@" ;;
esac

ranks=$1
program=("${@:2}")
hostname first
mount -t tmpfs none /run
printf '%s\n' '127.0.0.1 localhost' "$first first node1" "$second second node2" >/run/hosts
mount --bind /run/hosts /etc/hosts
ip netns add second || unavailable "namespaces cannot be made here"
ip link add name wire type veth peer name wire netns second || unavailable "there is no veth"

# on HOST_NUMBER COMMAND...
on() {
  if [ "$1" = 0 ]; then
    "${@:2}"
  else
    nsenter --net=/run/netns/second unshare --uts sh -c 'hostname second; exec "$@"' - "${@:2}"
  fi
}

for host in 0 1; do
  on $host ip link set lo up
  on $host ip address add "10.0.0.$((host + 1))/24" dev wire
  on $host ip link set wire up
  if [ -n "${RATE:-}" ]; then
    on $host tc qdisc add dev wire root tbf rate "$RATE" burst 128kb latency 200ms ||
      unavailable "the link cannot be slowed"
  fi
done
# The kernel can take a second to say that the link runs, and libfabric passes over it until then.
for host in 0 1; do
  until [[ $(on $host ip link show wire) == *'state UP'* ]]; do sleep 0.02; done
done

# Nothing outside these namespaces can reach the daemons, so they check nobody's identity.
start_slurm() {
  export SLURM_CONF=/run/slurm/slurm.conf
  mkdir -p /run/slurm/{state,node1,node2}
  mount -t tmpfs none /sys/fs/cgroup
  echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf
  printf '%s\n' ClusterName=two SlurmctldHost=first AuthType=auth/none CredType=cred/none \
    ProctrackType=proctrack/linuxproc SlurmdParameters=config_overrides TmpFS=/run/slurm/%n \
    StateSaveLocation=/run/slurm/state SlurmdSpoolDir=/run/slurm/%n SlurmdPidFile=/run/slurm/%n.pid \
    SlurmctldLogFile=/run/slurm/controller.log SlurmdLogFile=/run/slurm/%n.log \
    "NodeName=node[1-2] NodeHostname=first,second CPUs=$ranks" \
    'PartitionName=all Nodes=ALL Default=YES' >$SLURM_CONF
  slurmctld
  on 0 slurmd -N node1
  on 1 slurmd -N node2
  for _ in {1..100}; do
    [ "$(sinfo --noheader --states=idle --format=%D)" != 2 ] || return 0
    sleep 0.2
  done
  tail /run/slurm/*.log >&2
  unavailable "Slurm did not start"
}

torchrun=(torchrun --no-python --nnodes 2 --nproc-per-node "$ranks")
started=()
# Neither host knows that the other has the same cores.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
[[ $launcher != srun* ]] || start_slurm
case $launcher in
  mpirun)
    mpirun --allow-run-as-root --bind-to none -x OMP_NUM_THREADS \
      --host "$first:$ranks,$second:$ranks" -n $((2 * ranks)) \
      --mca plm_rsh_agent "$self --ssh" --mca pml ob1 --mca btl self,vader,tcp \
      --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire --mca rtc ^hwloc \
      --mca mpi_yield_when_idle 1 "${options[@]}" "${program[@]}" &
    started+=($!) ;;
  variables)
    for ((rank = 0; rank < 2 * ranks; ++rank)); do
      on $((rank / ranks)) env RANK=$rank WORLD_SIZE=$((2 * ranks)) MASTER_ADDR=first \
        MASTER_PORT=29500 "${program[@]}" &
      started+=($!)
    done ;;
  zerort | torchrun)
    command=(zerort launch --nnodes 2 --nproc-per-node "$ranks")
    [ "$launcher" = zerort ] || command=("${torchrun[@]}")
    for host in 0 1; do
      on $host "${command[@]}" --node-rank $host --master-addr first "${options[@]}" "${program[@]}" &
      started+=($!)
    done ;;
  srun)
    srun -N2 --ntasks-per-node "$ranks" "${options[@]}" "${program[@]}" &
    started+=($!) ;;
  srun-zerort)
    srun -N2 "${options[@]}" zerort launch -n "$ranks" "${program[@]}" &
    started+=($!) ;;
  srun-torchrun)
    srun -N2 "${options[@]}" "${torchrun[@]}" --rdzv-backend c10d --rdzv-endpoint first \
      --rdzv-id job "${program[@]}" &
    started+=($!) ;;
esac
status=0
for process in "${started[@]}"; do wait "$process" || status=$?; done
awk -F'[: ]+' '$2 == "wire" { printf "bytes between hosts: %.0f\n", $3 + $11 }' /proc/net/dev >&2
exit $status

#!/usr/bin/env bash
# A one-node SLURM on this machine, for trying `worldmodel submit`. Needs root, and Debian's packages
# slurmctld, slurmd, slurm-client and munge. All of its files stay in FOLDER.
#
#   slurm_loopback.sh start FOLDER     then: export SLURM_CONF=FOLDER/slurm.conf
#   slurm_loopback.sh stop FOLDER
set -euo pipefail
[ $# = 2 ] || { echo "usage: $0 start|stop FOLDER" >&2; exit 2; }
folder=$(realpath -m "$2")
export SLURM_CONF=$folder/slurm.conf

start() {
    mkdir -p "$folder"/{state,spool}
    chmod 755 "$folder"
    (umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
    cat >"$SLURM_CONF" <<EOF
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=3
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=$(awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo)
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
EOF
    munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" --pid-file="$folder/munged.pid" \
        --log-file="$folder/munged.log" --seed-file="$folder/munged.seed"
    slurmctld -c
    slurmd -N localhost
    for _ in $(seq 30); do
        [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ] && return
        sleep 1
    done
    echo "SLURM did not come up; see the logs in $folder" >&2
    stop
    return 1
}

stop() {
    timeout 10 scancel --user="$(id -un)" 2>/dev/null || true
    for daemon in slurmd slurmctld munged; do
        if [ -f "$folder/$daemon.pid" ] && pid=$(cat "$folder/$daemon.pid") &&
            [ "$(cat "/proc/$pid/comm" 2>/dev/null)" = $daemon ]; then
            kill "$pid"
        fi
    done
}

case $1 in
start | stop) "$1" ;;
*) echo "usage: $0 start|stop FOLDER" >&2; exit 2 ;;
esac

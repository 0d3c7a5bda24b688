#!/usr/bin/env bash
# Runs a command beside a real Slurm of two nodes, each with two stand-in GPUs: slurm.sh FOLDER COMMAND...
# Start it as root in new network, PID and mount namespaces, so that nothing else can reach it and nothing outlives it.
set -euo pipefail
folder=$1 && shift
ip link set lo up && ip address add 127.0.0.2/8 dev lo
printf '127.0.0.1 localhost node1 node2 %s\n' "$(hostname)" >"$folder/hosts" && mount --bind "$folder/hosts" /etc/hosts
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool-%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=4 Gres=gpu:2
NodeName=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=node1,node2 Default=YES
CONF
printf 'Name=gpu File=/dev/%s\n' null zero >"$folder/gres.conf"
mungekey --keyfile "$folder/munge.key"
munged --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" --pid-file "$folder/munge.pid" \
  --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
for node in node1 node2; do slurmd -D -N $node >"$folder/$node.log" 2>&1 & done
for _ in {1..60}; do [[ $(sinfo --noheader --states=idle --format=%D 2>/dev/null) == 2 ]] || sleep 1; done
"$@"
squeue --noheader >"$folder/left-in-queue"

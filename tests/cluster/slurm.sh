#!/bin/bash
# usage: slurm.sh FOLDER
# A one-node SLURM with its state in FOLDER, for as long as standard input stays open. Its daemons
# listen on every interface, so tests/cluster/slurm.py gives them a network namespace of their own.
set -eu
folder=$1 node=$(hostname -s)
export SLURM_CONF=$folder/slurm.conf PATH=$PATH:/usr/sbin:/sbin

# MPICH names its shared memory after the job's number, which every such cluster uses again.
mount -t tmpfs none /dev/shm
ip link set lo up
ip addr add 127.0.0.2/8 dev lo # SLURM cannot resolve anything if 127.0.0.1 is the only address

cat > "$SLURM_CONF" <<END
ClusterName=mpitrain
SlurmctldHost=$node(127.0.0.1)
NodeName=$node NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
# The node has the cores that it is said to have, and jobs may share it.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
# A requeued job must wait until its old credential has expired.
AuthInfo=socket=$folder/munge.socket,cred_expire=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
StateSaveLocation=$folder
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
END

mkdir "$folder/spool"
mungekey --create --keyfile "$folder/munge.key"
munged --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
    --pid-file "$folder/munged.pid" --log-file "$folder/munged.log" --seed-file "$folder/munged.seed"
slurmctld
slurmd
echo started
read -r _ || true

"""A real SLURM cluster of one node, with its own configuration, ports and munge socket."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from support.processes import wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=plain Nodes=localhost PriorityTier=1 Default=YES
PartitionName=graceful Nodes=localhost PriorityTier=1 GraceTime=45
PartitionName=urgent Nodes=localhost PriorityTier=2
"""


class SlurmCluster:
    """Runs SLURM's commands. The node's two GPUs are empty files, and jobs train on the CPU."""

    def __init__(self, folder):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, **options):
        return subprocess.check_output(command, env=self.environment, text=True, **options).strip()

    def submit(self, *arguments, cwd):
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd)

    def field(self, job, name):
        return self.run("squeue", "--noheader", "--states=all", f"--job={job}", f"--Format={name}")


@contextmanager
def slurm_cluster(folder):
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for name in ("gpu0", "gpu1", "plugstack.conf"):
        (folder / name).touch()
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    cluster = SlurmCluster(folder)
    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        # --force: munged wants its socket in a folder that every user can reach.
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%t") == "idle")
        yield cluster

"""Real Ray and real Slurm, on hosts of a test's own."""

import os
import sys
from pathlib import Path

from tests.support.cli import wait_until
from tests.support.programs import program

SLURM = """
ClusterName=test
SlurmctldHost={name}
SlurmUser=root
MinJobAge=3600
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={name} CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""


def start_ray(head, *workers):
    """The head offers no CPUs, as is usual."""
    ray = Path(sys.executable).with_name("ray")
    for host in (head, *workers):
        host.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/mnt"}
        host.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-tests-token"}
        # Short, since the paths of Ray's sockets must be.
        (scratch := host.folder / "ray").mkdir()
        host.mounts[Path("/mnt")] = scratch
        own = [f"--node-ip-address={host.address}", "--object-store-memory=100000000", "--block"]
        first = ["--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats"]
        later = [f"--address={head.address}:6379", "--num-cpus=4"]
        host.start("ray.log", ray, "start", *own, *(first if host is head else later))
        wait_until(lambda host=host: "runtime started" in (host.folder / "ray.log").read_text())


def start_slurm(host):
    """One node, which is its own controller."""
    source = "Debian has it in slurmctld, slurmd, slurm-client and munge"
    munged, controller, node, _ = (
        program(n, source) for n in ("munged", "slurmctld", "slurmd", "srun")
    )
    folder = host.folder
    (folder / "slurm.conf").write_text(SLURM.format(name=host.name, folder=folder))
    # No cgroup is used, but without a plugin's name slurmd looks for their file system.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    host.env["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    host.start("munge.out", munged, "-F", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists)
    host.start("slurmctld.log", controller, "-D")
    host.start("slurmd.log", node, "-D")
    wait_until(lambda: host.run("sinfo", "-ho%T", code=None).stdout.strip() == "idle")

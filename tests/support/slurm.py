"""A real two-node Slurm cluster, in a private network namespace that has only the loopback interface."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from support.runs import run_cli
from support.waiting import wait_until

# `cat` keeps the namespace alive until its standard input is closed.
_NAMESPACE_SCRIPT = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && exec cat"


class SlurmTestCluster:
    """Runs commands against the cluster in `directory`, in the network namespace of the process `namespace_pid`."""

    def __init__(self, namespace_pid, directory):
        self._nsenter = ["nsenter", f"--net=/proc/{namespace_pid}/ns/net"]
        self.directory = directory
        self.environment = os.environ | {"SLURM_CONF": f"{directory}/slurm.conf"}
        self._expedited_attempts = set()

    def run(self, *command):
        """Run `command`, which must succeed, and return its standard output."""
        return subprocess.check_output([*self._nsenter, *map(str, command)], env=self.environment, text=True).strip()

    def run_cli(self, *arguments, cwd, **variables):
        """Run `lexkiln ARGUMENTS --json` with the additional environment `variables`, and return the process."""
        launcher = [*self._nsenter, sys.executable, "-m"]
        return run_cli(*arguments, "--json", launcher=launcher, cwd=cwd, env=self.environment | variables)

    def run_cli_json(self, *arguments, cwd, **variables):
        """Call `run_cli`, assert that the command succeeded, and return its parsed result."""
        process = self.run_cli(*arguments, cwd=cwd, **variables)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    def wait_until(self, condition):
        """Poll until `condition()` is true. Meanwhile, shorten Slurm's delay of each requeued job from 11 seconds."""

        def poll_cluster():
            output = self.run("squeue", "--noheader", "--states=PENDING", "--Format=JobID,RestartCnt")
            for job_id, requeue_count in map(str.split, output.splitlines()):
                if int(requeue_count) and (job_id, requeue_count) not in self._expedited_attempts:
                    self._expedited_attempts.add((job_id, requeue_count))
                    # A node accepts the job again from the second after it has revoked the previous credential.
                    command = ["scontrol", "update", f"JobId={job_id}", "StartTime=now+2"]
                    # This fails if the job has started since it was listed.
                    subprocess.run([*self._nsenter, *command], env=self.environment, check=False)
            return condition()

        wait_until(poll_cluster, poll_interval=0.3)

    def wait_for_job(self, job_id):
        """Wait until the job has ended, and return its final state and its requeue count."""
        self.wait_until(lambda: job_id not in self.run("squeue", "--noheader", "--format=%i").split())
        output = self.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format=State,RestartCnt")
        state, requeue_count = output.split()
        return state, int(requeue_count)


@contextlib.contextmanager
def start_slurm_cluster(control_script):
    """Yield a `SlurmTestCluster`, which `control_script start|stop DIRECTORY` starts and stops."""
    command = ["unshare", "--net", "sh", "-c", _NAMESPACE_SCRIPT]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process,
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
    ):
        assert namespace_process.stdout.readline() == b"ready\n"
        cluster = SlurmTestCluster(namespace_process.pid, directory)
        cluster.run(control_script, "start", directory)
        try:
            yield cluster
        finally:
            cluster.run(control_script, "stop", directory)

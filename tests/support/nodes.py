"""Two nodes on one machine. Each has its own network namespace and host name, and a veth pair is their only link."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

NODE_ADDRESSES = {"node-0": "192.0.2.10", "node-1": "192.0.2.11"}  # This range is reserved for documentation.
_NAMESPACE_FLAGS = ("--net", "--uts", "--mount")
# `cat` keeps the namespaces alive until its standard input is closed.
_HOLDER_COMMAND = ("sh", "-c", "echo ready && exec cat")


@dataclass(frozen=True)
class Node:
    name: str
    holder_pid: int

    def build_command(self, *command):
        """Return a command line that runs `command` in this node's namespaces."""
        flags = [f"--target={self.holder_pid}", "--user", "--preserve-credentials", *_NAMESPACE_FLAGS]
        return ["nsenter", *flags, f"--wd={Path.cwd()}", *map(str, command)]

    def run(self, *command):
        """Run `command`, which must succeed, and return its standard output."""
        return subprocess.check_output(self.build_command(*command), text=True)

    @contextlib.contextmanager
    def start_process(self, command, log_path, **variables):
        """Yield a process that runs `command` in a new PID namespace, so that killing it kills all its descendants."""
        init_command = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "sh"]
        with (
            log_path.open("w") as log,
            subprocess.Popen(
                self.build_command(*init_command, *command), stdout=log, stderr=log, env=os.environ | variables
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()


@contextlib.contextmanager
def create_two_nodes(directory):
    """Yield two nodes that share the file system, resolve each other's names, and have no route to anything else."""
    first_command = ["unshare", "--map-root-user", *_NAMESPACE_FLAGS]
    probe_command = [*first_command, "--pid", "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    has_programs = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not has_programs or subprocess.run(probe_command, check=False).returncode:
        pytest.skip("needs `unshare`, `nsenter`, `ip` and permission to create namespaces and a veth pair")
    hosts_path = directory / "etc-hosts"
    addresses = {"localhost": "127.0.0.1"} | NODE_ADDRESSES
    hosts_path.write_text("".join(f"{address} {name}\n" for name, address in addresses.items()))
    with contextlib.ExitStack() as stack:

        def create_node(name, command):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen([*command, *_HOLDER_COMMAND], **pipes))
            assert holder.stdout.readline() == b"ready\n"
            return Node(name, holder.pid)

        first_node = create_node("node-0", first_command)
        # The nodes share a user namespace, which lets the first one create an interface in the second.
        second_node = create_node("node-1", first_node.build_command("unshare", *_NAMESPACE_FLAGS))
        first_node.run("ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second_node.holder_pid)
        for node in (first_node, second_node):
            node.run("hostname", node.name)
            node.run("mount", "--bind", hosts_path, "/etc/hosts")
            node.run("ip", "address", "add", f"{NODE_ADDRESSES[node.name]}/31", "dev", "eth0")
            node.run("ip", "link", "set", "lo", "up")
            node.run("ip", "link", "set", "eth0", "up")
        yield first_node, second_node

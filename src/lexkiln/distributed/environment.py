"""The rank and world size of this process, as a launcher's environment variables describe them."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

RENDEZVOUS_FILE_VARIABLE = "LEXKILN_MEETING_FILE"
UNKNOWN_HOST = "an unknown host"
_LAUNCHER_VARIABLES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"}
# Job markers. The script lists its nodes in the first, and reads the files SUSPECT_HOST_PREFIX + HOST after a crash.
HOST_LIST_MARKER = "hosts"
SUSPECT_HOST_PREFIX = "suspect-"


def get_host_name() -> str:
    """Return the name of this node. In a Slurm job it is Slurm's name, which may differ from the kernel's."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


@contextlib.contextmanager
def patch_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables `values` within the block, and restore their previous values after it."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@dataclass(frozen=True)
class DistributedEnvironment:
    """The position of this process in its job. The defaults describe a single process without a launcher."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # The index among this node's ranks, which selects the GPU.
    local_world_size: int = 1
    has_launcher: bool = False
    rendezvous_file: str | None = None  # Set only for the ranks that `--ranks` and `submit` start.

    @classmethod
    def from_environment(cls) -> Self:
        """Read the variables that `torchrun` and `deepspeed` set, or return the defaults if they are absent."""
        if not os.environ.keys() >= _LAUNCHER_VARIABLES:
            return cls()
        local_rank = int(os.environ["LOCAL_RANK"])
        # torchrun sets LOCAL_WORLD_SIZE, and deepspeed sets LOCAL_SIZE.
        local_world_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or local_rank + 1
        return cls(
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            local_rank=local_rank,
            local_world_size=int(local_world_size),
            has_launcher=True,
            rendezvous_file=os.environ.get(RENDEZVOUS_FILE_VARIABLE),
        )

    def write_job_marker(self, name: str, text: str = "") -> None:
        """Write `text` to the file `name` next to the rendezvous file, for the script that started the ranks.

        The first rank to write a name wins. Without a rendezvous file, or on an I/O error, nothing is written.
        """
        if self.rendezvous_file:
            with contextlib.suppress(OSError), Path(self.rendezvous_file).with_name(name).open("x") as file:
                file.write(text)

    def report_suspect_host(self, host: str) -> None:
        """Tell the job script that `host` appears to have caused a failure."""
        self.write_job_marker(SUSPECT_HOST_PREFIX + host)

    def read_rank_hosts(self) -> list[str]:
        """Return the host of each rank, as far as the job script has listed them. It needs no connection to them."""
        path = Path(self.rendezvous_file).with_name(HOST_LIST_MARKER) if self.rendezvous_file else None
        node_hosts = path.read_text().split() if path and path.exists() else []
        rank_hosts = [host for host in node_hosts for _ in range(self.local_world_size)]
        if len(rank_hosts) == self.world_size:
            return rank_hosts
        return [get_host_name() if self.world_size == self.local_world_size else UNKNOWN_HOST] * self.world_size

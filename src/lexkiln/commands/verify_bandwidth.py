"""Measures collective bandwidth inside one of `verify`'s runs, on its mesh, which saves starting the ranks again."""

from lexkiln import storage
from lexkiln.distributed.bandwidth import measure_bandwidth
from lexkiln.training.callbacks import Callback, StepContext

BANDWIDTH_FILE = "bandwidth.json"


class BandwidthCallback(Callback):
    """Writes the result of `measure_bandwidth` to BANDWIDTH_FILE in the run directory, before the first step."""

    def on_step_begin(self, context: StepContext) -> None:
        if context.step == 1:
            report = measure_bandwidth(context.mesh)
            if context.mesh.world_group.rank == 0:
                storage.write_json(context.run_directory / BANDWIDTH_FILE, report)

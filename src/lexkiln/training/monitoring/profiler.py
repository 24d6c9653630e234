"""Records `torch.profiler` traces of the steps in `monitor.profile_steps`, in `RUN/profiles/`."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity

from lexkiln.training.session import TrainingSession

log = logging.getLogger(__name__)


class StepProfiler:
    """Writes one trace for each run of consecutive profiled steps. Every rank has a profiler, even if it is idle."""

    def __init__(self, session: TrainingSession) -> None:
        self._session = session
        self._rank = session.mesh.world_group.rank
        self._steps = session.config.monitor.list_profiled_steps()
        ranks = session.config.monitor.profile_ranks
        self._is_selected = ranks == "all" or self._rank in ranks
        self._profile: torch.profiler.profile | None = None
        self._recorded_steps = range(0)

    @contextlib.contextmanager
    def record_step(self, step: int) -> Iterator[None]:
        """Record the `with` block if `step` is profiled, and write the trace unless the next step is too."""
        if step not in self._steps:
            yield
            return
        if not self._recorded_steps and self._is_selected:
            self._start_profile()
        self._recorded_steps = range(self._recorded_steps.start or step, step + 1)
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step + 1 not in self._steps:
            self.finish_trace()

    def finish_trace(self) -> None:
        """Write the trace of the steps recorded so far, if there are any. Every rank calls this."""
        if not self._recorded_steps:
            return
        self._session.watchdog.extend_timeout()  # A large trace takes minutes to write.
        self.close()
        self._session.mesh.cpu_group.barrier()

    def close(self) -> None:
        """Stop recording and write the trace, without waiting for other ranks, which may have failed."""
        profile = self._profile
        steps = self._recorded_steps
        self._profile = None
        self._recorded_steps = range(0)
        if profile is None:
            return
        name = f"steps-{steps[0]}-{steps[-1]}-rank-{self._rank}.pt.trace.json.gz"
        path = self._session.run.directory / "profiles" / name
        with _suppress_errors():
            profile.stop()
            path.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))
            log.info(f"Wrote the profiler trace {path}")

    def _start_profile(self) -> None:
        activities = [ProfilerActivity.CPU]
        if self._session.mesh.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with _suppress_errors():
            profile = torch.profiler.profile(activities=activities, record_shapes=True)
            profile.start()
            self._profile = profile


def warn_about_unreachable_profiles(session: TrainingSession) -> None:
    """Warn if `monitor.*` selects a step or a rank that the run lacks. A resume may have fewer ranks, so it goes on."""
    monitor = session.config.monitor
    step_count = session.config.train.steps
    world_size = session.mesh.world_group.size
    if max(monitor.list_profiled_steps(), default=0) > step_count:
        log.warning(f"monitor.profile_steps={monitor.profile_steps} goes past the last step, {step_count}")
    if monitor.profile_ranks != "all" and max(monitor.profile_ranks) >= world_size:
        log.warning(f"monitor.profile_ranks has rank {max(monitor.profile_ranks)}, and the last is {world_size - 1}")


@contextlib.contextmanager
def _suppress_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        log.warning(f"The profiler failed, and training continues without this trace: {error}")

"""Profiles one training step, and prints its time by operator category. The arguments are a training command's."""

import argparse
import collections
import re
import sys
import time

from harness import print_header, print_row
from torch import Tensor
from torch.profiler import profile

from lexkiln.cli.main import main as run_command
from lexkiln.extend import Callback, StepContext
from lexkiln.references import make_reference

PROFILED_STEP = 3  # The first steps page in fresh memory.
# An operator belongs to the first category whose pattern matches its name.
OPERATOR_PATTERNS = {
    "Matrix products": r"aten::(add|b|badd?b)?mm",
    "Fused attention": r"aten::_scaled_dot_product",
    "Softmax": r"aten::_softmax|aten::amax",
    "Activations": r"aten::(gelu|silu)",
    "Norms": r"aten::(native_layer|_fused_rms)_norm",
    "Optimizer": r"aten::(_fused_adamw|linalg_vector_norm)",
    "Other tensor operations": r"aten::",
}


class StepProfiler(Callback):
    """Profiles one step, prints its time by operator category, and exits."""

    def on_step_begin(self, context: StepContext) -> None:
        if context.step == PROFILED_STEP:
            self.profiler = profile()
            self.profiler.start()
            self.start_time = time.perf_counter()

    def on_step_end(self, context: StepContext, loss: Tensor, grad_norm: Tensor) -> None:
        if context.step != PROFILED_STEP:
            return
        step_seconds = time.perf_counter() - self.start_time
        self.profiler.stop()
        events = self.profiler.key_averages()
        time_fractions: collections.Counter[str] = collections.Counter()
        for event in events:
            for category, pattern in OPERATOR_PATTERNS.items():
                if re.match(pattern, event.key):
                    time_fractions[category] += event.self_cpu_time_total / 1e6 / step_seconds
                    break
        print_header(f"A step of {step_seconds:.2f} s", "share")
        for category, fraction in time_fractions.most_common():
            print_row(category, f"{fraction:.0%}")
        print_row("Outside torch's operators", f"{1 - time_fractions.total():.0%}")
        print(events.table(sort_by="self_cpu_time_total", row_limit=12))
        sys.exit()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_known_args()
    run_command([*sys.argv[1:], "--set", f"custom.callbacks={make_reference(StepProfiler)}"])


if __name__ == "__main__":
    main()

"""The differentiable collectives have the same gradients in compiled code as in eager code."""

import pytest

from support.collectives import compute_eager_and_compiled_gradients
from support.ranks import run_on_ranks

COLLECTIVE_NAMES = [
    "gather_from_sequence_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "copy_to_tensor_parallel_region",
    "all_reduce_across_tensor_parallel_region",
]


@pytest.mark.slow
def test_compiled_collectives_match_eager_gradients():
    for gradients in run_on_ranks(2, compute_eager_and_compiled_gradients, COLLECTIVE_NAMES):
        for name, (eager_gradient, compiled_gradient) in gradients.items():
            assert any(eager_gradient), name
            assert compiled_gradient == eager_gradient, name

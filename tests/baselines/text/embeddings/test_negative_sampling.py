"""The Numba SGD kernel, compared with autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lexkiln.baselines.text.embeddings.negative_sampling import run_sgd_pass

LR = 1e-3
NOISE_ID = 4
NEGATIVE_COUNT = 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_cbow", "examples"),
    [(False, [([0], 1), ([1], 0), ([1], 2), ([2], 1)]), (True, [([1], 0), ([0, 2], 1), ([1], 2)])],
)
def test_sgd_pass_follows_gradient_of_negative_sampling_loss(is_cbow, examples):
    """With a window of 1 and one noise word, the pass is deterministic. At a small LR, its updates are additive."""
    input_embeddings = torch.randn(5, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    output_embeddings = torch.randn(5, 8, generator=torch.Generator().manual_seed(1), requires_grad=True)
    updated_inputs = input_embeddings.detach().numpy().copy()
    updated_outputs = output_embeddings.detach().numpy().copy()
    run_sgd_pass(
        token_ids=np.int32([0, 1, 2, 3]),
        line_ids=np.int32([0, 0, 0, 1]),
        input_embeddings=updated_inputs,
        output_embeddings=updated_outputs,
        bag_rows=np.arange(6, dtype=np.int32),
        bag_offsets=np.arange(6, dtype=np.int64),
        noise_table=np.int32([NOISE_ID]),
        is_cbow=is_cbow,
        window=1,
        negative_count=NEGATIVE_COUNT,
        lr=np.float32(LR),
        rng_state=np.uint64(0),
    )
    for input_ids, target_id in examples:
        total = input_embeddings[input_ids].sum(0)
        # The value is the mean, but each input word receives the full gradient of the mean.
        hidden = total + (total / len(input_ids) - total).detach()
        positive_term = F.logsigmoid(hidden @ output_embeddings[target_id])
        negative_term = F.logsigmoid(-hidden @ output_embeddings[NOISE_ID])
        (positive_term + NEGATIVE_COUNT * negative_term).backward()
    for updated, initial in [(updated_inputs, input_embeddings), (updated_outputs, output_embeddings)]:
        torch.testing.assert_close((torch.from_numpy(updated) - initial) / LR, initial.grad, atol=0.05, rtol=0.02)

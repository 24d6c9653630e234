"""Log-likelihoods over a prefix tree on a GPU, compared with transformers on the CPU."""

import numpy as np
import pytest
import torch

from lexkiln.distributed.mesh import Mesh
from lexkiln.inference.loglikelihood import compute_loglikelihoods
from support.few_shot import create_requests, score_with_transformers
from support.generation import FAMILIES, load_gpt, save_random_gpt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_loglikelihoods_match_transformers(family, tmp_path):
    hf_model = save_random_gpt(family, tmp_path)
    requests = create_requests(40, max_length=110)
    expected = np.array([score_with_transformers(hf_model, request)[0] for request in requests])
    mesh = Mesh(device=torch.device("cuda"))
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.03)):
        model = load_gpt(tmp_path, "cuda", dtype)
        for max_pass_tokens in (64, None):
            values = compute_loglikelihoods(model, requests, mesh, max_pass_tokens=max_pass_tokens).values
            assert np.linalg.norm(values - expected) < tolerance * np.linalg.norm(expected)

"""The benchmark's Muon peer follows Trainer's schedule. Without its decay, it would be far weaker."""

import importlib
from pathlib import Path

import pytest
import torch


def test_scheduler_reaches_both_optimizers_through_accelerate(monkeypatch):
    import accelerate

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    layers = torch.nn.ModuleDict({"layers": torch.nn.Sequential(torch.nn.Linear(4, 4))})
    model = torch.nn.ModuleDict({"model": layers, "head": torch.nn.Linear(4, 4)})
    peer_optimizer = importlib.import_module("peer_trainer").MuonWithAdamW(model, muon_lr=0.2, adamw_lr=0.1)
    optimizer = accelerate.Accelerator(cpu=True).prepare(peer_optimizer)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    optimizer.step()
    rates = [group["lr"] for inner in peer_optimizer.optimizers for group in inner.param_groups]
    assert rates == pytest.approx([0.1, 0.05, 0.05])

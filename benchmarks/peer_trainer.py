"""Trains a recipe's model on the same data with transformers' Trainer, and prints the step times."""

import argparse
import contextlib
import json
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers
from peer_objectives import OBJECTIVES

from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.models.hf.config_conversion import convert_to_hf_config
from lexkiln.pretrain.job import build_job
from lexkiln.training.device import choose_device, choose_precision, configure_process

WARMUP_FRACTION = 0.05
DECAY_FRACTION = 0.6  # The rate holds until this fraction of the steps remains, and then decays linearly to zero.
WEIGHT_DECAY = 0.1
BETAS = (0.9, 0.95)


class Fp32InsteadOfBf16(torch.overrides.TorchFunctionMode):
    """Makes torch's Muon orthogonalize in fp32, which is as accurate, and far faster where bf16 is emulated."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") == torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return function(*args, **kwargs)


class MuonWithAdamW(torch.optim.Optimizer):
    """`torch.optim.Muon` for the blocks' matrices and AdamW for the other parameters, as one optimizer for Trainer."""

    def __init__(self, model: torch.nn.Module, muon_lr: float, adamw_lr: float) -> None:
        matrices = []
        tables = []
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                (matrices if ".layers." in name else tables).append(parameter)
        vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
        adamw_groups = [{"params": tables}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizers = [
            torch.optim.Muon(matrices, muon_lr, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(adamw_groups, adamw_lr, BETAS, weight_decay=WEIGHT_DECAY, fused=True),
        ]
        self.inner_groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        super().__init__([{"params": group["params"], "lr": group["lr"]} for group in self.inner_groups], {})

    def step(self, closure: None = None) -> None:
        # The scheduler sets the rates of the outer groups, which accelerate has replaced with copies.
        for inner_group, group in zip(self.inner_groups, self.param_groups, strict=True):
            inner_group["lr"] = group["lr"]
        has_bf16 = choose_precision("auto", self.param_groups[0]["params"][0].device) == "bf16"
        with contextlib.nullcontext() if has_bf16 else Fp32InsteadOfBf16():
            for optimizer in self.optimizers:
                optimizer.step()


class StepTimer(transformers.TrainerCallback):
    """Records when training starts and when each step ends."""

    def __init__(self) -> None:
        self.start_time = 0.0
        self.step_end_times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.step_end_times.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("data")
    parser.add_argument("--set", nargs="*", default=[], help="lexkiln overrides; only lr applies to the optimizer")
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--muon-lr", type=float, help="use torch.optim.Muon at this rate for the blocks' matrices")
    parser.add_argument("--bf16", action="store_true", help="use bf16 where it is fast")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--allocator", action="store_true", help="use lexkiln's allocator settings")
    parser.add_argument("--validate", action="store_true", help="also print the validation error")
    options = parser.parse_args()
    device = choose_device("auto", DistributedEnvironment())
    timer = StepTimer()
    if options.allocator:
        configure_process(device, DistributedEnvironment())
    with tempfile.TemporaryDirectory() as output_directory:
        job = build_job(options.recipe, options.data, output_directory, None, options.set, 1)
        train = job.recipe.train
        objective = OBJECTIVES[job.recipe.model.architecture.model_class](job)
        transformers.set_seed(train.seed)
        hf_config = convert_to_hf_config(job.recipe.model) | objective.config_overrides
        model = objective.model_class.from_config(transformers.AutoConfig.for_model(**hf_config))
        micro_batch_size = min(options.micro_batch or train.global_batch, train.global_batch)
        arguments = transformers.TrainingArguments(
            output_directory,
            max_steps=train.steps,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=train.global_batch // micro_batch_size,
            learning_rate=job.recipe.optimizer.lr,
            adam_beta2=BETAS[1],
            weight_decay=WEIGHT_DECAY,
            warmup_steps=round(WARMUP_FRACTION * train.steps),
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"num_decay_steps": round(DECAY_FRACTION * train.steps), "decay_type": "linear"},
            seed=train.seed,
            optim="adamw_torch_fused",
            bf16=options.bf16 and choose_precision("auto", device) == "bf16",
            torch_compile=options.compile,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        optimizer = None
        if options.muon_lr:
            optimizer = MuonWithAdamW(model.to(device), options.muon_lr, job.recipe.optimizer.lr)
        rows = objective.build_rows()
        transformers.Trainer(model, arguments, None, rows, callbacks=[timer], optimizers=(optimizer, None)).train()
    result: dict[str, Any] = {"step_seconds": np.diff([timer.start_time, *timer.step_end_times]).tolist()}
    if options.validate:
        with torch.no_grad():
            result["error"] = objective.compute_error(model.eval())
    print(json.dumps(result))


if __name__ == "__main__":
    main()

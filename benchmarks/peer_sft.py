"""Trains for one epoch with TRL's SFTTrainer, in the file's order, and prints the losses and the CPU time."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is created.

import datasets
import peft
import safetensors.torch
import torch
import transformers
import trl


class CpuTimer(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start_seconds = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.process_time() - self._start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--lora-factors", help="a safetensors file with the initial A factors, by PEFT's names")
    parser.add_argument("--no-checkpointing", action="store_true")
    parser.add_argument("--packing", action="store_true")
    options = parser.parse_args()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_kernels=False
    )
    if options.lora_factors:
        factors = safetensors.torch.load_file(options.lora_factors)
        rank = len(next(iter(factors.values())))
        lora_config = peft.LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora_config)
        assert not model.load_state_dict(factors, strict=False).unexpected_keys
    dataset = datasets.Dataset.from_list(list(map(json.loads, options.data.read_text().splitlines())))
    timer = CpuTimer()
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = trl.SFTConfig(
            output_directory,
            num_train_epochs=1,
            per_device_train_batch_size=options.batch,
            learning_rate=options.lr,
            assistant_only_loss=True,
            packing=options.packing,
            train_sampling_strategy="sequential",
            bf16=False,  # Most CPUs emulate it, several times slower.
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **({"gradient_checkpointing": False} if options.no_checkpointing else {}),
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, callbacks=[timer])
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    print(json.dumps({"losses": losses, "cpu_seconds": timer.seconds}))


if __name__ == "__main__":
    main()

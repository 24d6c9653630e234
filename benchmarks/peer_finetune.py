"""Fine-tunes on a GLUE task or SQuAD with transformers' Trainer, and prints the step time and the dev metrics."""

import argparse
import json
import tempfile

import datasets
import transformers
from peer_tasks import GlueTask, SquadTask
from peer_trainer import StepTimer

from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.evaluation.task_dataset import load_evaluation_dataset
from lexkiln.training.device import choose_device, choose_precision

DEFAULT_EVAL_BATCH_SIZE = 8  # Trainer's default


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("task", "model", "data"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, required=True, help="with 0, the model is only evaluated")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--best", action="store_true", help="pad to the longest row, and use bf16 where it is fast")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    device = choose_device("auto", DistributedEnvironment())
    timer = StepTimer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # transformers' example scripts pad every row to the maximum length. Without padding, Trainer pads each batch.
    padding = False if options.best else "max_length"
    task = SquadTask(tokenizer, padding) if options.task == "squad" else GlueTask(options.task, tokenizer, padding)
    transformers.set_seed(0)
    model = task.model_class.from_pretrained(
        options.model, **task.model_options, use_safetensors=True, use_kernels=False
    )

    def load_examples(split: str) -> list:
        return load_evaluation_dataset(options.task, options.data, ExampleReadConfig(), split).splits[split]

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch or task.batch_size,
            per_device_eval_batch_size=task.batch_size if options.best else DEFAULT_EVAL_BATCH_SIZE,
            learning_rate=3e-5,
            weight_decay=0.01,
            warmup_steps=round(0.06 * options.steps),
            optim="adamw_torch_fused",
            bf16=options.best and choose_precision("auto", device) == "bf16",
            torch_compile=options.compile,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, processing_class=tokenizer, callbacks=[timer])
        result: dict[str, object] = {}
        if options.steps:
            trainer.train_dataset = datasets.Dataset.from_dict(task.encode_examples(load_examples("train")))
            trainer.train()
            end_times = timer.step_end_times[len(timer.step_end_times) // 3 :]  # the first third is a warmup
            result["step_seconds"] = (end_times[-1] - end_times[0]) / (len(end_times) - 1)
        dev_examples = load_examples("dev")
        output = trainer.predict(datasets.Dataset.from_dict(task.encode_examples(dev_examples)))
        result["metrics"] = task.compute_metrics(dev_examples, output)
    print(json.dumps(result))


if __name__ == "__main__":
    main()

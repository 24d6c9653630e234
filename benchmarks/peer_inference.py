"""Runs greedy generation, or computes the loss of short documents, in the way that transformers' guides show."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers


def generate_greedily(model: Any, tokenizer: Any, prompt: str, new_token_count: int) -> dict[str, Any]:
    inputs = tokenizer(prompt, return_tensors="pt")
    start_time = time.perf_counter()
    output_ids = model.generate(**inputs, max_new_tokens=new_token_count, do_sample=False)
    new_ids = output_ids[0, inputs.input_ids.shape[1] :].tolist()
    return {"ids": new_ids, "tokens_per_s": len(new_ids) / (time.perf_counter() - start_time)}


def compute_mean_loss(model: Any, tokenizer: Any, path: Path) -> float:
    """Return the cross-entropy per token of the documents in the JSON Lines file `path`."""
    loss_sum = 0.0
    token_count = 0
    for line in path.read_text().splitlines():
        input_ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(json.loads(line)["text"]).input_ids]])
        target_count = input_ids.numel() - 1
        loss_sum += model(input_ids, labels=input_ids, use_cache=False).loss.item() * target_count
        token_count += target_count
    return loss_sum / token_count


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt")
    parser.add_argument("--count", type=int)
    parser.add_argument("--text", type=Path, help="a JSON Lines file whose documents fit the model's context")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_safetensors=True, use_kernels=False)
    if options.prompt:
        result = generate_greedily(model, tokenizer, options.prompt, options.count)
    else:
        result = {"metrics": {"loss": compute_mean_loss(model, tokenizer, options.text)}}
    print(json.dumps(result))


if __name__ == "__main__":
    main()

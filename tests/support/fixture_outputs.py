"""Outputs that the compatibility fixtures record. They use only the public API, the stored files and transformers."""

import hashlib
import json
from pathlib import Path

import torch
import transformers

from lexkiln import api


def summarize_prepared_documents(data_directory):
    """Return the document count and a digest of every document's split and text."""
    rows = api.inspect(data_directory, documents="all")["documents"]
    content = json.dumps([[row["split"], row["text"]] for row in rows])
    return {"count": len(rows), "sha256": hashlib.sha256(content.encode()).hexdigest()}


def read_loss_curve(run_directory):
    """Return the per-step columns of metrics.jsonl and the last val_loss, or None for a run without steps."""
    path = Path(run_directory) / "metrics.jsonl"
    if not path.exists():
        return None
    rows = [row for row in map(json.loads, path.read_text().splitlines()) if row["step"] > 0]
    curve = {name: [row[name] for row in rows] for name in ("step", "tokens", "lr", "loss", "grad_norm")}
    return curve | {"val_loss": rows[-1].get("val_loss")}


def compute_exported_logits(run_directory, output_directory):
    """Export a run, and return the last 8 outputs of its stock transformers class for a fixed input."""
    api.export(run_directory, out=output_directory)
    config = transformers.AutoConfig.from_pretrained(output_directory)
    model = getattr(transformers, config.architectures[0]).from_pretrained(output_directory).eval()
    if config.model_type.startswith("vit"):
        inputs = {"pixel_values": torch.linspace(-1, 1, 3 * 8 * 8).view(1, 3, 8, 8)}
        if config.model_type == "vit_mae":
            inputs["noise"] = torch.arange(4.0)[None]
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(output_directory)("Then the class", return_tensors="pt")
    with torch.no_grad():
        return model(**inputs)[0].flatten()[-8:].tolist()

"""Fine-tuning tasks: each encodes examples, decodes predictions and computes metrics."""

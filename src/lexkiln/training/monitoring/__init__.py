"""Training metrics, in metrics.jsonl, W&B and TensorBoard, and profiler traces."""

"""LoRA: its settings, the adapters of a model in training, the stored frozen weights, and merging and export."""

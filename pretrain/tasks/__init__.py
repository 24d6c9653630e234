"""Pre-training objectives. Each is a `Task` that builds batches from prepared data for a model's `forward`.

- `causal_lm`: next-token prediction (GPT).
- `masked_lm`: masked language modeling (BERT), which uses `masking`, `sentence_pairs` and `boundaries`.
- `vision`: image classification (ViT) and masked autoencoding (MAE), which use `image_samples`, `image_workers` and
  `augmentation`.
"""

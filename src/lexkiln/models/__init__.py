"""The GPT, BERT and ViT models and their configs. `hf` converts them to and from the transformers format."""

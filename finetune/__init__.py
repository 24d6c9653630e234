"""Fine-tuning and evaluation for classification, question answering, tagging and dependency parsing."""

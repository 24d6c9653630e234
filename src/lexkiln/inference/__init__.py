"""Generation, perplexity and image classification with a trained model."""

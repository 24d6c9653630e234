"""Zero-shot and few-shot tasks, on which a language model is judged by the likelihoods that it gives to answers."""

"""Language models: Kneser-Ney n-grams, an LSTM and ELMo."""

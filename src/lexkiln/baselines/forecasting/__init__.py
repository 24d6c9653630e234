"""Time series forecasting with an RNN."""

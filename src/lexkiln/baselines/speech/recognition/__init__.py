"""Speech recognition with a GMM-HMM and with CTC."""

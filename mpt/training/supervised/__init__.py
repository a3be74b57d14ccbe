"""The jobs that learn from fixed data: pretraining, SFT, reward modelling and DPO."""

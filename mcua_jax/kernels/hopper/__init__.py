"""Fused convolutions for NVIDIA Hopper GPUs, in Pallas. `fused.py` chooses when to use them."""

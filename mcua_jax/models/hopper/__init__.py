"""Fused convolutions for NVIDIA Hopper GPUs, in Pallas. `kernels.py` chooses when to use them."""

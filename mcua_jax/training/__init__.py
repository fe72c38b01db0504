"""The five stages of training, their one loop, and their checkpoints. `stages.py` is the place to start reading."""

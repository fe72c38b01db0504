"""Samplers, scores, combiners, the gate and its calibration."""

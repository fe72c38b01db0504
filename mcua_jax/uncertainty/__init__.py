"""Scores, combiners, the gate and its calibration. They work on logits, and import no model."""

"""Metrics and the report, from saved logits alone."""

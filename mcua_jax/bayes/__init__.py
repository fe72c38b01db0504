"""Samplers, which draw several plausible versions of a trained context network, and the posteriors behind them."""

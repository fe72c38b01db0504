"""Flags and printing. Nothing else imports this package."""

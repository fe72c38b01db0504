"""The two training stages and what keeps them resumable."""

"""Finding, reading, checking and augmenting images."""

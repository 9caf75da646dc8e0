"""The master's decisions: which groups, generations and workers there should be."""

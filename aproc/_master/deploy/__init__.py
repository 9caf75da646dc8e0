"""Changing what a tree runs: a start, a reload, a restart and recycling."""

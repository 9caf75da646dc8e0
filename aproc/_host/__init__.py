"""This machine: the platform, its accounts, and the files by which one process finds another."""

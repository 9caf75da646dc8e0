"""A process pool on the supervisor."""

"""The listeners and the output, which the master holds on behalf of its workers."""

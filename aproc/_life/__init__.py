"""The lifecycle of one worker, with no I/O. A template runs it when its master is dead."""

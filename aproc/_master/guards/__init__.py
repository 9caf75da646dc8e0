"""What keeps a job from running twice, on this host or across hosts."""

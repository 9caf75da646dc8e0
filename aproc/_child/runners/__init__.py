"""What a worker does with its life. The table of kinds names one of these for each."""

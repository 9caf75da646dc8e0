"""The groups of a master: services and their slots, batches, and the tree that holds them."""

"""Getting the user's code, and the libraries that it uses, into a process."""

"""A rank's event loop, its link to the Manager, and the command stream that rank 0 issues."""

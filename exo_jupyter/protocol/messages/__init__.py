"""The messages on each link between processes, one module for each link."""

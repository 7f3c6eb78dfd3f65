"""Starting the ranks of one job, and supervising them."""

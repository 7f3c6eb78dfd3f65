"""The ways in which bytes travel between the ranks of one job."""

"""What any part of a rank may use: its link to the Manager, its vitals, and rank 0's futures."""

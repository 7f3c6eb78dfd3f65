"""The caches of sequences, and how a call of the model is given them."""

"""Reading and editing activations while mlx-lm's model code runs."""

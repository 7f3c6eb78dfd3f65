"""What each engine declares about itself, and how engines are found. None of it imports model code."""

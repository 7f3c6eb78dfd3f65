"""The HTML and plain text that views are made of."""

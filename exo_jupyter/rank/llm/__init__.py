"""Serving a language model: from a prompt through the scheduler and the model runner to text."""

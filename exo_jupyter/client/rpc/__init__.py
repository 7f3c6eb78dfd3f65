"""How this process talks to a Manager, and through it to a model's ranks."""

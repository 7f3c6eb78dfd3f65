"""Reading a model's output as it arrives: reasoning, tool calls and stop strings."""

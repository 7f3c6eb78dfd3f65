"""Python functions as tools for a model, and Python types as JSON Schemas."""

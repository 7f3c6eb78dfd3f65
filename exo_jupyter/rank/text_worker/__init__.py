"""The text worker: a child of rank 0 that runs templates, tokenising and grammars outside the step loop."""

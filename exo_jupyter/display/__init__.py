"""Internal: how the client's objects look, in a notebook and on a terminal."""

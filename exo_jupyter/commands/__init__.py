"""Internal: the commands of `%exo` and `exo-jupyter`, and their flags."""

"""What the tiny configs of mixtures of experts and latent attention need besides the common sizes."""

OVERRIDES = {}

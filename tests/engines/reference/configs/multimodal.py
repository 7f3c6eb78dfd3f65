"""What the tiny configs of multimodal models need besides the common sizes."""

OVERRIDES = {}

"""What the tiny configs of recurrent and hybrid models need besides the common sizes."""

OVERRIDES = {}

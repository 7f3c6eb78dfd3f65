"""One reading of a checkpoint's config and weight files, which every engine shares."""

"""`doctor --self-test`: a tiny model on the user's own hosts, against stored logits from transformers."""

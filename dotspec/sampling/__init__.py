"""From logits to a token: the pick, and the constraints on it."""

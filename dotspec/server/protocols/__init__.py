"""A module for each protocol: its request's model, which makes a `Generation`, and the `Responder` for it."""

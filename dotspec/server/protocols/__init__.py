"""A module for each protocol: the model of its request, which makes a `Call`, and the `Responder` that answers it."""

"""The parts that networks are wired from. They hold weights, and no state."""

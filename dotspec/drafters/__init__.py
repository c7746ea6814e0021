"""Who guesses. base.py has the protocol, and planner.py decides whose guesses are verified."""

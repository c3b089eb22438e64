"""The trainer's side: iteration, state and frameworks."""

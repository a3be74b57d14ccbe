"""Checks that a run survives faults, and that a long run does not leak memory."""

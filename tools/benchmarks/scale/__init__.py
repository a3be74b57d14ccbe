"""Counts what one rank of a large job does, with the other ranks simulated."""

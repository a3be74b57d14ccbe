"""The keys of every command, and how they are read. Nothing here imports torch, so help and mistakes show at once."""

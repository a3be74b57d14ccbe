"""Generation outside training: loading a model for it, and working through a file of prompts."""

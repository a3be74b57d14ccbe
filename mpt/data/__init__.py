"""Tokenizers, file readers and packing."""

"""Fuzzers for the code that reads untrusted input: data files, configs and requests."""

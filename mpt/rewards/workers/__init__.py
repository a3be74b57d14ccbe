"""Worker processes for plain reward functions.

    trainer (`pool`, `handle`) ──> keeper (`keeper`) ──> worker (`worker`) ──> what a function starts

The keeper is a fresh interpreter, so nothing is forked from a process with threads or CUDA, and the user's script is
not run again. It runs no user code, and so can always kill everything below it. multiprocessing and the pools built on
it offer neither that nor a way to stop one call.
"""

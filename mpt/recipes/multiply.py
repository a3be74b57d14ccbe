"""A tool. The model is shown its name, its type hints and its docstring."""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    # The model can pass anything, and a text times a large number would fill the memory.
    return int(a) * int(b)

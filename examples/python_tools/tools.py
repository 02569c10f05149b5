"""A tool is a plain function. The model is shown its name, its parameters and its docstring."""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b

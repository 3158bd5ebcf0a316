"""What every layer shares: pytrees, checks, errors and numerical conventions. It is private."""

__all__: list[str] = []

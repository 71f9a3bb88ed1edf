"""A storage benchmark for AI infrastructure.

The public interface is the two programs, `dlio_benchmark` and `dlio`, with their keys and result files.
Every submodule is private and may change.
"""

__version__ = "0.3.0"
__all__ = ["__version__"]

"""The private names that `graphs.py` imports from here. They live in `system/internals.py`."""

from snugfit.system.internals import foreach_norm, foreach_zero_, stop_allocating_to_pool

__all__ = ["foreach_norm", "foreach_zero_", "stop_allocating_to_pool"]

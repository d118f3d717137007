"""The parts of benchmarks/kernel_cost.py. See docs/kernel_cost.md."""

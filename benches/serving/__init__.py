"""The parts of `make bench-serve`."""

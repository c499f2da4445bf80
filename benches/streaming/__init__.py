"""The parts of `make bench-stream`."""

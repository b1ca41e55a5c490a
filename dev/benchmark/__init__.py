"""The parts of dev/bench.py."""

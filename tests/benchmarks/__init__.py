"""Benchmarks beside peers. Run them with `make bench`; they are no part of the tests."""

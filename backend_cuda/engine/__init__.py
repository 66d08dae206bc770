"""Serve a model's calls: replay a program, build one, or run op by op."""

"""Adapters for other people's trainers. Each imports its trainer, which the library never does."""

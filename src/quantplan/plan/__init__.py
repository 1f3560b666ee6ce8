"""The plan language: definitions, their compiler and its views. Imports no torch."""

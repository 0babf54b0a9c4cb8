"""Loops over compiled programs."""

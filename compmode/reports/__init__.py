"""Turns records into text."""

"""Measuring and converting models."""

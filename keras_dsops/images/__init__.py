"""Encoded pictures to pixels, in NumPy: their headers, their formats, and how they are cropped and resized."""

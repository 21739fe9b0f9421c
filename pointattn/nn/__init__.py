"""Modules. Features are (batch, points, channels), or (total, channels) when packed, in and out."""

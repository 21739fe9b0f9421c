"""The operators as functions. Heads come last: (batch, points, heads, dim), or (total, heads, dim) when packed."""

from pointattn.functional.geometry import ball_query, farthest_point_sample, group, interpolate, knn, neighbor_max

__all__ = ["ball_query", "farthest_point_sample", "group", "interpolate", "knn", "neighbor_max"]

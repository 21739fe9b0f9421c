"""The operators as functions. Heads come last: (batch, points, heads, dim), or (total, heads, dim) when packed."""

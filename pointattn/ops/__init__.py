"""The registered operators. They take checked arguments, and hand them to the kernels or to the fallback."""

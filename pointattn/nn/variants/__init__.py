"""The attention variants that Lu's thesis surveys in section 2.3."""

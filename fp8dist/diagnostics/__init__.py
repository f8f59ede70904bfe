"""Tools that check float8 on a device, and say whether it pays."""

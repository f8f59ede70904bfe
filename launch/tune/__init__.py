"""`fp8dist tune`: finds the layers that float8 harms most, and writes a recipe without them."""

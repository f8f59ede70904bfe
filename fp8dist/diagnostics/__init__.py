"""Whether float8 is safe for a model, right on a device, and faster there."""

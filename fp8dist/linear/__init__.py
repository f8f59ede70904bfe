"""The layer, and what it shares with the other layers of its model."""

from fp8dist.linear.layer import Float8Linear

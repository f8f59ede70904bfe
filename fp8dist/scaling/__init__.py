"""From amax to scale across ranks and steps: who shares a block, the all-reduce, histories."""

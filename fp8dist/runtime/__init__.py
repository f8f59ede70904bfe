"""The float8 state of one model, and the hooks that keep it in step with the training loop."""

from fp8dist.runtime.model import ModelState, ModuleState, state_of, weights_of

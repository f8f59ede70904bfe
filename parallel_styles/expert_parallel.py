"""The style that gives each rank some of a module's experts."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle

from fp8dist.convert import obstacle
from fp8dist.layers import Float8Experts
from fp8dist.layers.experts import experts_kind, run_in_high_precision, stacked_parameters
from fp8dist.parallel_styles.plain import distribute_parameters
from fp8dist.runtime import checks, state_of, weights_of
from fp8dist.runtime.model import ensure_state
from fp8dist.scaling.spans import mesh_axis


class Float8ExpertParallel(ParallelStyle):
    """Splits an expert module's experts over a mesh, and sends each token to its experts' ranks.

    Tokens, and their gradients in backward, are cast before they travel. Results return in high
    precision. Each rank passes the module its own tokens, as plain tensors. The experts' gradients
    are averaged over the ranks' batches, as data parallelism averages all others.

    Experts that a conversion left out are split too, and stay in high precision.

    Args:
        ranks_per_batch: how many ranks share the tokens of one batch and add up its gradient, as
            those of sequence parallelism do. They count as one in that average, here and in
            FSDP's over the ranks that hold the same experts.
    """

    def __init__(self, *, ranks_per_batch: int = 1) -> None:
        if ranks_per_batch < 1:
            raise ValueError(f"ranks_per_batch must be at least 1, not {ranks_per_batch}.")
        self.ranks_per_batch = ranks_per_batch

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        kind, parameters = experts_kind(module), stacked_parameters(module)
        if kind is None:
            raise ValueError(
                f"Float8ExpertParallel is for expert modules, and {type(module).__name__} is none. "
                "Apply it to the module that holds the stacked weights, such as 'mlp.experts'."
            )
        checks.check_not_sharded([module], "parallelize_module")
        checks.compare_recipes([weights_of(module).values()], device_mesh)
        if others := [name for name, _ in module.named_parameters() if name not in parameters]:
            raise ValueError(
                f"{type(module).__name__} has the parameter '{others[0]}' beside its experts' "
                "weights and biases, and each rank would train its own copy. Shard this model "
                "with FSDP alone."
            )
        if not isinstance(module, Float8Experts):
            state = state_of(module)
            if state is None or state.left_out is None:
                raise ValueError(
                    f"Float8ExpertParallel found a {type(module).__name__} that has not been "
                    "converted. Call convert_to_float8_training with experts=True before "
                    "parallelize_module."
                )
            if cause := obstacle(module):
                raise ValueError(
                    "Float8ExpertParallel replaces the forward of an expert module, and cannot "
                    f"here: {cause}. Shard this model with FSDP alone."
                )
            run_in_high_precision(module)
        distribute_parameters(self, module, device_mesh, Shard(0))
        ensure_state(module).split_experts(mesh_axis(device_mesh, 0), self.ranks_per_batch)
        return module

"""Every private PyTorch name that the library uses, and every difference between versions."""

from fp8dist.compat.allocator import use_expandable_segments
from fp8dist.compat.attention import flash_attention, flash_attention_backward
from fp8dist.compat.autograd import (
    graph_is_retained,
    in_backward,
    may_be_checkpointed,
    version,
    wanted_gradients,
)
from fp8dist.compat.collectives import (
    ALL_GATHER_OP,
    ALL_TO_ALL_OP,
    FROM_ONE_RANK_OPS,
    WAIT_OP,
    WRAP_ASYNC_OPS,
    AsyncCollectiveTensor,
    all_gather,
    all_gather_each,
    all_reduce,
    all_to_all,
    broadcast_like,
    collective,
    count_in_store,
    differentiable_all_to_all,
    finish_cpu_gathers_at_once,
    group_device,
    group_named,
    group_of_ranks,
    reduce_scatter,
    wait,
)
from fp8dist.compat.compiler import (
    always_compiled,
    as_dtype,
    as_plain_tangent,
    constant_result,
    has_memory,
    is_compiled,
    is_exporting,
    is_intercepted,
    is_tracing,
    known_true,
    never_compiled,
    not_recomputed,
    of_any_length,
    set_even_in_checkpoint,
    specialized,
)
from fp8dist.compat.dtensor import (
    is_strided_shard,
    local_tensor,
    mending_uneven_gathers,
    with_contiguous_local,
    wrap_local,
)
from fp8dist.compat.fake import (
    NEEDS_VALUES_ERRORS,
    fake_tensors,
    init_fake_world,
    is_inferring_shapes,
    real_tensors,
)
from fp8dist.compat.fsdp import (
    FsdpGradient,
    around_fsdp_methods,
    forward_hook_before_fsdp,
    fsdp_groups,
    fsdp_meshes,
    fsdp_reshards_partly,
    is_fsdp_managed,
    premul_factor,
    running_fsdp_roots,
    set_reduce_scatter,
)
from fp8dist.compat.graphs import (
    around_graphed_callables,
    in_unpatched_graphed_callables,
    is_capturing,
    keep_for_graphs,
    mark_static,
    refuse_capture,
)
from fp8dist.compat.modules import (
    WRAPPER_NAMES,
    has_hook,
    parameter,
    remove_hook,
    runs_foreign_hooks,
    runs_hooks,
)
from fp8dist.compat.pipelining import (
    after_pipeline_trial,
    before_pipeline_split,
    before_split_backward,
)
from fp8dist.compat.tensors import (
    RESHAPE_OPS,
    TO_COPY_OP,
    TRACING_TENSORS,
    DispatchMode,
    assert_async,
    count_dispatch_modes,
    current_dispatch_mode,
    foreach_copy_,
    foreach_zero_,
    grouped_mm,
    no_torch_function,
    plain_tensors,
    raw_device,
    raw_stream,
    reshape_new,
    scaled_grouped_mm,
    scaled_mm,
    set_data,
    swap_contents,
    tree_leaves,
    tree_map,
    without_dispatch_modes,
    wrapper_subclass,
    written_tensors,
)

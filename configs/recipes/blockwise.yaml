# One scale for each 1x128 run of an activation or gradient, and each 128x128 tile of a weight.
extends: rowwise
cast_config_input: {scaling_granularity: blockwise}
cast_config_weight: {scaling_granularity: blockwise_2d}
cast_config_grad_output: {scaling_granularity: blockwise}
gemm_config_output: {use_fast_accum: false}

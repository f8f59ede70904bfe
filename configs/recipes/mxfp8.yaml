# One e8m0 scale for each 32 elements along the dim that each matmul contracts.
extends: rowwise
cast_config_input: {scaling_granularity: mx}
cast_config_weight: {scaling_granularity: mx}
cast_config_grad_output: {scaling_granularity: mx}

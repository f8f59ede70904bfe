# One scale for each row or column, along the dim that each matmul contracts.
cast_config_input: {scaling_granularity: axiswise, target_dtype: e4m3}
cast_config_weight: {scaling_granularity: axiswise, target_dtype: e4m3}
cast_config_grad_output: {scaling_granularity: axiswise, target_dtype: e4m3}
round_scales_to_power_of_2: true
requantize_for_backward: true

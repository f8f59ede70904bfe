# One scale for each tensor, from its current amax.
cast_config_input: {scaling_granularity: tensorwise, target_dtype: e4m3}
cast_config_weight: {scaling_granularity: tensorwise, target_dtype: e4m3}
cast_config_grad_output: {scaling_granularity: tensorwise, target_dtype: e5m2}

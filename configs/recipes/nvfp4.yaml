# Four-bit values, with an e4m3 scale for each 16 of them and a float32 one for each matrix.
cast_config_input: {scaling_granularity: nvfp4, target_dtype: e2m1}
cast_config_input_for_grad_weight: {hadamard_rotation: true}
# Square tiles give forward and backward the same weight. Under a power of two, an export can keep
# the trained values of layers that a server fuses.
cast_config_weight: {scaling_granularity: nvfp4_2d, target_dtype: e2m1, round_scales_to_power_of_2: true}
cast_config_grad_output: {scaling_granularity: nvfp4, target_dtype: e2m1, stochastic_rounding: true}
cast_config_grad_output_for_grad_weight: {hadamard_rotation: true}
gemm_config_output: {use_fast_accum: false}
high_precision_tail: 0.15

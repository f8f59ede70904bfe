cast_config_input:
  scaling_type: delayed
  scaling_granularity: tensorwise
  target_dtype: e4m3
  static_scale: null
  round_scales_to_power_of_2: false
cast_config_input_for_grad_weight:
  scaling_type: delayed
  scaling_granularity: tensorwise
  target_dtype: e4m3
  static_scale: null
  round_scales_to_power_of_2: false
cast_config_weight:
  scaling_type: dynamic
  scaling_granularity: tensorwise
  target_dtype: e4m3
  static_scale: null
  round_scales_to_power_of_2: false
cast_config_weight_for_grad_input:
  scaling_type: dynamic
  scaling_granularity: tensorwise
  target_dtype: e4m3
  static_scale: null
  round_scales_to_power_of_2: false
cast_config_grad_output:
  scaling_type: delayed
  scaling_granularity: tensorwise
  target_dtype: e5m2
  static_scale: null
  round_scales_to_power_of_2: false
cast_config_grad_output_for_grad_weight:
  scaling_type: delayed
  scaling_granularity: tensorwise
  target_dtype: e5m2
  static_scale: null
  round_scales_to_power_of_2: false
gemm_config_output:
  use_fast_accum: true
gemm_config_grad_input:
  use_fast_accum: false
gemm_config_grad_weight:
  use_fast_accum: false
enable_fsdp_float8_all_gather: false
pad_inner_dim: false
emulate: false
force_recompute_fp8_weight_in_bwd: false
round_scales_to_power_of_2: false
requantize_for_backward: false
reuse_weight_cast: false
reduce_amax_over_data_parallel: false
amax_history_len: 4
amax_margin: 0
amax_compute_algo: max
layers:
  '*.down':
    cast_config_input:
      scaling_type: dynamic
      scaling_granularity: axiswise
      target_dtype: e4m3
      static_scale: null
      round_scales_to_power_of_2: false
    cast_config_input_for_grad_weight:
      scaling_type: dynamic
      scaling_granularity: axiswise
      target_dtype: e4m3
      static_scale: null
      round_scales_to_power_of_2: false
    cast_config_weight:
      scaling_type: dynamic
      scaling_granularity: axiswise
      target_dtype: e4m3
      static_scale: null
      round_scales_to_power_of_2: false
    cast_config_weight_for_grad_input:
      scaling_type: dynamic
      scaling_granularity: axiswise
      target_dtype: e4m3
      static_scale: null
      round_scales_to_power_of_2: false
    cast_config_grad_output:
      scaling_type: dynamic
      scaling_granularity: axiswise
      target_dtype: e4m3
      static_scale: null
      round_scales_to_power_of_2: false
    cast_config_grad_output_for_grad_weight:
      scaling_type: dynamic
      scaling_granularity: axiswise
      target_dtype: e4m3
      static_scale: null
      round_scales_to_power_of_2: false
    gemm_config_output:
      use_fast_accum: true
    gemm_config_grad_input:
      use_fast_accum: false
    gemm_config_grad_weight:
      use_fast_accum: false
    enable_fsdp_float8_all_gather: false
    pad_inner_dim: false
    emulate: false
    force_recompute_fp8_weight_in_bwd: false
    round_scales_to_power_of_2: true
    requantize_for_backward: true
    reuse_weight_cast: false
    reduce_amax_over_data_parallel: false
    amax_history_len: 1024
    amax_margin: 0
    amax_compute_algo: max
    layers: {}

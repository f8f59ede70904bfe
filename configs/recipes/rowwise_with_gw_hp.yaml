# Rowwise, with the weight gradient in high precision.
extends: rowwise
cast_config_weight_for_grad_input: {scaling_granularity: tensorwise}
cast_config_input_for_grad_weight: {scaling_type: disabled, scaling_granularity: tensorwise}
cast_config_grad_output_for_grad_weight: {scaling_type: disabled, scaling_granularity: tensorwise}

# Inputs and gradients are scaled from the amax of earlier steps. Weights stay dynamic, since
# their amax is agreed once per forward anyway.
extends: tensorwise
cast_config_input: {scaling_type: delayed}
cast_config_grad_output: {scaling_type: delayed}

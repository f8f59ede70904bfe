"""One step of training: the loss, gradients, optimizers, pipelines and balancing."""

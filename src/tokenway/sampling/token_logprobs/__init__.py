"""Log-probabilities of given tokens, for training and evaluating. `reference` defines `cpu` and `gpu`."""

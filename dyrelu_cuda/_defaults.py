"""The default of each option, for the modules, the functions and the reference alike."""

BETA = 1.0

# DY-ReLU's, as in the paper.
BASE = "relu"
GATE = "sigmoid"
INIT_SLOPES = (1.0, 0.0)
INIT_INTERCEPTS = (0.0, 0.0)
LAMBDA_A = 1.0
LAMBDA_B = 0.5
TEMPERATURE = 10.0
DIVISOR = 3.0

HIDDEN_ACTIVATION = "relu"  # Of squeeze-and-excitation.

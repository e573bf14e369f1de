"""How an op runs: on the kernels, behind autograd, in a compiled graph, or as the reference."""

"""What the activations do for accuracy. Each study is one command."""

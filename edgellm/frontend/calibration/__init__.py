"""GPTQ on the IR: the text that it takes, the float model that runs it, and the rounding."""

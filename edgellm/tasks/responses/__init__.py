"""Tool calls, reasoning and structured output: how they are asked for, enforced and parsed."""

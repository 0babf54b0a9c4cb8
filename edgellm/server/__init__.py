"""`edgellm serve`: OpenAI's and Anthropic's HTTP APIs over loaded models. docs/serving.md is its manual."""

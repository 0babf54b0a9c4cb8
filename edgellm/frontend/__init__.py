"""From a checkpoint or a loaded model to IR, by tracing the stock transformers code."""

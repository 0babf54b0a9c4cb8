"""A kernel launch as a TensorRT `IPluginV3`."""

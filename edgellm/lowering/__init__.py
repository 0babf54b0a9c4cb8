"""From a network of plain IR ops to a TensorRT engine, through `INetworkDefinition`."""

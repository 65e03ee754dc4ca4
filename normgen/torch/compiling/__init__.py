"""The `torch.compile` backend: finds the norms in a graph from Dynamo and runs them as ops."""

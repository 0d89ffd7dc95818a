from dlmengine.layers.linear import Linear as QuantizedLinear  # noqa: F401

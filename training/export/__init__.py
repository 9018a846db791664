"""Export models to ONNX and lume-torch."""

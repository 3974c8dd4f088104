"""What leaves this package: metrics as tables, and policies and models as ONNX."""

"""Running a trained policy in a game: in Python, or as an ONNX model."""

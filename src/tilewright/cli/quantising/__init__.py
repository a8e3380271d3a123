"""The steps of `tilewright quantize`. ONNX Runtime writes the file, and every run of a model is Tilewright's."""

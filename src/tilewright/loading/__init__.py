"""What a `Model` is made from: an ONNX source and its translation, or a `.tw` file that holds the results as well."""

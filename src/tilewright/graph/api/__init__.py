"""The public graph API, on the model of oneDNN's: describe ops, get partitions, compile them, execute them."""

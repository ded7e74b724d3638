"""What runs a decoder on tokens: the cache and the loop of a batch, and sampling. It knows nothing of text."""

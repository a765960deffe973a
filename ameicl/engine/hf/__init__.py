"""The Hugging Face engine: packed and unpacked paths, layer fusion, and the probe."""

"""Any OpenAI-compatible chat endpoint, with no tokenizer or weights on this machine."""

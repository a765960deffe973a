"""Engines that run elsewhere: vLLM, Ray workers, and servers behind a URL."""

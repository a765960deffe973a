"""Prefixes x queries x labels -> scores, on Hugging Face, vLLM, a server or Ray."""

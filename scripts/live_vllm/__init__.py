"""Serves random-weight models in a real vLLM, without the plugin and with it."""

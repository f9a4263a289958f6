"""A model of vLLM for the demo and the tests. It runs no language model: its words mean nothing."""

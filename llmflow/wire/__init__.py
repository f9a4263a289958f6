"""HTTP/1.1 for the token path: a listener, an ASGI adapter for it, and pooled connections to engines.

httptools does all the parsing. Nothing here knows about language models. The package exists because
a task, a cancel scope or a checkpoint for each token is most of what a general server costs.
"""

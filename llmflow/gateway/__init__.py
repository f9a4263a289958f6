"""The client app: the request path, and the routing and health of the instances behind it."""

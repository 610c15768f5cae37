"""All that the bridge uses of gRPC."""


class RpcError(Exception):
    """Polymetis raises it bare, with no details."""

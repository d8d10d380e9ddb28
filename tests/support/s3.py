"""A local S3 server."""

from contextlib import contextmanager

from support.processes import free_port


@contextmanager
def bucket(name):
    """Gives a client, and the variables with which another process reaches the bucket."""
    import boto3  # slow to import, and only slow tests need them
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test-secret"}
    client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
    client.create_bucket(Bucket=name)
    environment = {key.upper(): value for key, value in keys.items()}
    try:
        yield client, environment | {"AWS_ENDPOINT_URL": client.meta.endpoint_url}
    finally:
        server.stop()

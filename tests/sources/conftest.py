"""A fixture belongs to the file that imports it, so these folders share one import and one S3 server."""

from tests.storage.faulty_http import server
from tests.storage.s3_server import s3

__all__ = ["s3", "server"]

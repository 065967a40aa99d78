"""Ranged requests to S3 are written by jaxresume itself, and are held against botocore's."""

import calendar
import time

import botocore.config
import botocore.session
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from jaxresume.storage.s3 import account, ranged
from tests.support.bucket import inside


@pytest.mark.parametrize("token", [None, "a session's token"])
def test_requests_to_s3_are_signed_as_botocore_signs_them(token):

    keys = account.Keys("name", "secret", token)
    for prefix in ("https://abc.s3.eu-west-1.amazonaws.com/", "http://127.0.0.1:9000/abc/"):
        path = ranged._target(prefix, "s3://abc/a b//../é+%=~.bin")
        request = AWSRequest("GET", prefix.removesuffix("abc/").rstrip("/") + path)
        S3SigV4Auth(Credentials("name", "secret", token), "s3", "eu-west-1").add_auth(request)
        second = calendar.timegm(time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
        ours = ranged._signer(prefix, "eu-west-1", keys, second)(path).splitlines()
        assert {*map(str.lower, ours)} == {f"{x}: {y}".lower() for x, y in request.headers.items()}


@pytest.mark.full
@pytest.mark.parametrize(
    ("bucket_name", "endpoint", "style"),
    [
        ("abc", None, None),
        ("a.b.c", None, None),
        ("abc", None, "path"),
        ("abc", "http://h:9", None),
        ("abc", "https://s3.example.com", "virtual"),
    ],
)
@inside
def test_objects_in_s3_have_the_addresses_that_botocore_gives(bucket_name, endpoint, style):

    class Unsent(Exception):
        pass

    def hold_back(request, **_):
        raise Unsent(request.url)

    config = botocore.config.Config(
        s3=style and {"addressing_style": style}, ignore_configured_endpoint_urls=True
    )
    keys = {"aws_access_key_id": "name", "aws_secret_access_key": "secret"}
    s3 = botocore.session.Session().create_client(
        "s3", "eu-west-1", endpoint_url=endpoint, config=config, **keys
    )
    s3.meta.events.register("before-send", hold_back)
    with pytest.raises(Unsent) as caught:
        s3.get_object(Bucket=bucket_name, Key="k")
    assert ranged._prefix(s3.meta.endpoint_url, bucket_name, style) + "k" == str(caught.value)

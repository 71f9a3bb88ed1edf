"""moto's S3 on 127.0.0.1, for machines without MinIO: python moto_server.py PORT KEY SECRET

moto takes any credentials, and dates every upload to 2010. Both are put right in front of it.
"""

import re
import sys
import time

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.server import create_backend_app
from werkzeug import Request, Response, run_simple

PORT, KEY, SECRET = sys.argv[1:]
moto = create_backend_app("s3")
started_by_upload = {}


def refusal(request):
    """The error code for a request that is not signed with our credentials."""
    pattern = r"Credential=([^/]+)/\d+/([^/]+)/.*SignedHeaders=([^,]+), *Signature=(\w+)"
    key, region, names, signature = re.search(pattern, request.headers["Authorization"]).groups()
    if key != KEY:
        return "InvalidAccessKeyId"
    headers = {name: request.headers[name] for name in names.split(";")}
    signed = AWSRequest(request.method, f"http://{request.host}{request.environ['RAW_URI']}", headers)
    signed.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(KEY, SECRET), "s3", region)
    expected = signer.signature(signer.string_to_sign(signed, signer.canonical_request(signed)), signed)
    return None if signature == expected else "SignatureDoesNotMatch"


def with_true_times(answer):
    """Of a request that starts an upload, or lists them."""
    uploads = re.findall(r"<UploadId>(.*?)<", answer)
    for upload in uploads:
        started_by_upload.setdefault(upload, time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime()))
    times = map(started_by_upload.get, uploads)
    return re.sub(r"(?<=<Initiated>)[^<]*", lambda _: next(times), answer)


def serve(environ, start_response):
    request = Request(environ, shallow=True)
    if "Authorization" not in request.headers:  # the check whether it is up
        return Response()(environ, start_response)
    if code := refusal(request):
        return Response(f"<Error><Code>{code}</Code></Error>", 403)(environ, start_response)
    response = Response.from_app(moto, environ)
    if "uploads" in request.args:
        response.data = with_true_times(response.get_data(as_text=True))
    return response(environ, start_response)


run_simple("127.0.0.1", int(PORT), serve, threaded=True)

"""The keys under `storage.storage_options`, which DLIO hands to its object-store libraries."""

SECTION = "storage.storage_options"

OBEYED_OPTIONS = (
    "endpoint_url",
    "region",
    "s3_region",
    "ca_bundle",
    "s3_force_path_style",
    "access_key_id",
    "secret_access_key",
    "session_token",
)
SILENT_OPTIONS = ("storage_library", "uri_scheme")  # mlpstorage sends them
IGNORED_OPTIONS = {
    "s3_max_attempts": "the benchmark has its own rule for retries",
    "prefetch_workers": "reader.read_threads sets the requests in flight",
    "prefetch_window": "reader.prefetch_size sets how far the readers go ahead",
    "secure": "the endpoint's scheme decides whether TLS is used",
}
PUBLIC_OPTIONS = {*OBEYED_OPTIONS, *SILENT_OPTIONS, *IGNORED_OPTIONS} - {
    "access_key_id",
    "secret_access_key",
    "session_token",
}

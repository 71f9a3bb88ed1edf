# DLIO's DLRM on parquet files, in a bucket. Give your own endpoint and bucket.
defaults: [dlrm_s3dlio_file, _self_]
model: {name: dlrm_s3dlio_s3}
dataset: {data_folder: data/dlrm/train}

storage:
  storage_type: s3
  storage_root: mlp-flux
  storage_options: {endpoint_url: "http://127.0.0.1:9200"}

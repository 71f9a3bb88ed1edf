# DLIO's unet3d on A100, generated in a bucket and read from it. Give your own endpoint and bucket.
defaults: [unet3d_a100, _self_]
workflow: {generate_data: true}
dataset: {data_folder: "s3://s3pytorchconnector", record_length_bytes_stdev: 0}

storage:
  storage_type: s3
  storage_root: s3pytorchconnector
  storage_options: {endpoint_url: "http://localhost:9020", region: us-east-1}

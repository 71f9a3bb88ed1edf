# Text to image: wide rows of embeddings.
model: {name: flux}
framework: pytorch
workflow: {generate_data: true, train: false, checkpoint: false}

dataset:
  data_folder: data/flux
  format: parquet
  num_files_train: 4296
  num_samples_per_file: 288
  record_length_bytes: 2164832
  parquet:
    row_group_size: 48
    columns:
      - {name: t5_encodings, dtype: float32, size: 524328}
      - {name: clip_encodings, dtype: float32, size: 409}
      - {name: mean, dtype: float32, size: 8232}
      - {name: logvar, dtype: float32, size: 8232}
      - {name: timestamp, dtype: float32, size: 7}

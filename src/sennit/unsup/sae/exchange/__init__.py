"""The folders in which SAELens and sparsify keep a sparse autoencoder."""

"""Sparse coding, autoencoders, predictive sparse decomposition, k-means and whitening."""

"""Autoencoders, dictionaries, PSD, LISTA, k-means and the estimators."""

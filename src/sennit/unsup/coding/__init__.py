"""Dictionaries, predictive sparse decomposition, LISTA and k-means."""

"""`fit`: from data to a trained model behind its preprocessing, with its figures and its folder."""

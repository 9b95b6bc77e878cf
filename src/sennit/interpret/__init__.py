"""What a model of another library computes: the features that an autoencoder finds in its activations."""

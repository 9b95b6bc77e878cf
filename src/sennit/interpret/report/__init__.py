"""The page that judges a model and shows what each unit responds to."""

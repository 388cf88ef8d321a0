"""Pictures of scenes and of what the model does with them."""

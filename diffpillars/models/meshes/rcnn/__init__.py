"""What BAAM and GSNet share: a Keypoint R-CNN, and a pose and a mesh for each car it finds."""

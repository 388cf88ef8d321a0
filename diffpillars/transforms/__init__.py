"""How an image is fitted to a network and its boxes are restored, and augmentation."""

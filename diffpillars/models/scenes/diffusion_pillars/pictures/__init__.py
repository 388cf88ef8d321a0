"""CLEVR pictures as people have them: with no camera, cropped, in margins or in other tones."""

<?xml version="1.0"?>
<opencv_storage>
<image_width>480</image_width>
<image_height>320</image_height>
<camera_matrix type_id="opencv-matrix">
  <rows>3</rows>
  <cols>3</cols>
  <dt>d</dt>
  <data>
    520.5 0. 238. 0. 522.5 161.5 0. 0. 1.</data></camera_matrix>
<distortion_coefficients type_id="opencv-matrix">
  <rows>1</rows>
  <cols>5</cols>
  <dt>d</dt>
  <data>
    -0.20000000000000001 0.050000000000000003 0.001 -0.002 0.01</data></distortion_coefficients>
</opencv_storage>

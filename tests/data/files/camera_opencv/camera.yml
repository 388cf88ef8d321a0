%YAML 1.2
---
image_width: 480
image_height: 320
camera_matrix: !!opencv-matrix
   rows: 3
   cols: 3
   dt: d
   data: [ 520.5, 0., 238., 0., 522.5, 161.5, 0., 0., 1. ]
distortion_coefficients: !!opencv-matrix
   rows: 1
   cols: 5
   dt: d
   data: [ -0.20000000000000001, 0.050000000000000003, 0.001, -0.002,
       0.01 ]

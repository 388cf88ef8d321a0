image_width: 480
image_height: 320
camera_name: front
camera_matrix:
  rows: 3
  cols: 3
  data: [520.5,   0.     , 238.,
           0.     , 522.5, 161.5,
           0.     ,   0.     ,   1.     ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.2, 0.05, 1e-3, -0.002, 0.01]
rectification_matrix:
  rows: 3
  cols: 3
  data: [1., 0., 0., 0., 1., 0., 0., 0., 1.]
projection_matrix:
  rows: 3
  cols: 4
  data: [498., 0., 237., 0., 0., 512., 162., 0., 0., 0., 1., 0.]

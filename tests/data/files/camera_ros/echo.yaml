header:
  stamp:
    sec: 12
    nanosec: 0
  frame_id: front
height: 320
width: 480
distortion_model: plumb_bob
d: [-0.2, 0.05, 0.001, -0.002, 0.01]
k:
- 520.5
- 0.0
- 238.0
- 0.0
- 522.5
- 161.5
- 0.0
- 0.0
- 1.0
roi:
  height: 0
  width: 0
---

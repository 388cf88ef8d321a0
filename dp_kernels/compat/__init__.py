"""Other libraries' functions on our ops, with their names, arguments and result shapes.

Import `mmcv`, `pcdet`, `mmdet3d`, `pytorch3d` or `bev` from this package. None needs the library
that it is named after, and all run on the CPU too.
"""

// Projective geometry. A projection is 3 rows of 4 numbers, from the world to (u·w, v·w, w).
// A box is [x, y, z, dx, dy, dz, yaw], with z up.

const NEAR = 0.01;
const ROUND_SIDES = 32; // of the polygon that stands for a circle

/** A box's top and its four sides, as corners that run counter-clockwise when seen from outside. */
export const FACES = [
  [4, 5, 6, 7],
  [0, 1, 5, 4],
  [1, 2, 6, 5],
  [2, 3, 7, 6],
  [3, 0, 4, 7],
];

export const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** The point at this distance from another, in this level direction. */
export function step([x, y, z], distance, angle) {
  return [x + distance * Math.cos(angle), y + distance * Math.sin(angle), z];
}

/** The bottom corners and then the top ones, in the order of `dp_kernels.convert.to_corners`. */
export function corners([x, y, z, dx, dy, dz, yaw]) {
  const signs = [
    [1, 1],
    [-1, 1],
    [-1, -1],
    [1, -1],
  ];
  const corner = (height, [along, across]) =>
    step(step([x, y, height], (along * dx) / 2, yaw), (across * dy) / 2, yaw + Math.PI / 2);
  return [z - dz / 2, z + dz / 2].flatMap((height) => signs.map((sign) => corner(height, sign)));
}

/** Points around a level section of a round object, at a `height` from -1 to 1 of its box's. */
export function section([x, y, z, dx, dy, dz, yaw], height, radius = 1) {
  return Array.from({ length: ROUND_SIDES }, (_, i) => {
    const angle = (2 * Math.PI * i) / ROUND_SIDES;
    const along = step([x, y, z + (height * dz) / 2], (radius * dx * Math.cos(angle)) / 2, yaw);
    return step(along, (radius * dy * Math.sin(angle)) / 2, yaw + Math.PI / 2);
  });
}

/** The corners of the smallest convex polygon around some pixels, by Andrew's monotone chain. */
export function hull(pixels) {
  const sorted = pixels.toSorted((a, b) => a[0] - b[0] || a[1] - b[1]);
  const half = (points) => {
    const chain = [];
    for (const point of points) {
      while (chain.length > 1 && !isFacing([...chain.slice(-2), point])) chain.pop();
      chain.push(point);
    }
    return chain.slice(0, -1);
  };
  return [...half(sorted), ...half(sorted.toReversed())];
}

export const topOf = ([x, y, z, , , dz]) => [x, y, z + dz / 2];

/** A world point as [u, v, depth], or null if it is behind the camera. */
export function project(projection, point) {
  const [uw, vw, w] = projection.map((row) => dot(row, [...point, 1]));
  return w > NEAR ? [uw / w, vw / w, w] : null;
}

/** Like `project` for several points, and null if any is behind the camera. */
export function projectAll(projection, points) {
  const pixels = points.map((point) => project(projection, point));
  return pixels.every(Boolean) ? pixels : null;
}

/** The world point at height z that is seen at a pixel, or null beyond the horizon. */
export function unproject(projection, pixel, z) {
  const [[a, b, e], [c, d, f]] = [0, 1].map((i) => {
    const row = projection[i].map((value, j) => value - pixel[i] * projection[2][j]);
    return [row[0], row[1], -row[2] * z - row[3]];
  });
  const point = [(e * d - b * f) / (a * d - b * c), (a * f - e * c) / (a * d - b * c), z];
  return point.every(Number.isFinite) && project(projection, point) ? point : null;
}

/** Whether a face, given as pixels with v down, is turned towards the camera. */
export function isFacing([a, b, c]) {
  return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]) < -1e-6;
}

/** The projection whose pixels are scaled, and then shifted. */
export function scaled([u, v, w], scale, left, top) {
  const mixed = (row, shift) => row.map((value, i) => scale * value + shift * w[i]);
  return [mixed(u, left), mixed(v, top), w];
}

/** A camera that looks at the origin, with a focal length of 1 and its principal point at 0. */
export function lookAtOrigin(azimuth, elevation, distance) {
  const [ca, sa, ce, se] = [azimuth, elevation].flatMap((x) => [Math.cos(x), Math.sin(x)]);
  return [
    [-sa, ca, 0, 0],
    [se * ca, se * sa, -ce, 0],
    [-ce * ca, -ce * sa, -se, distance],
  ];
}

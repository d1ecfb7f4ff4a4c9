// A box is [x1, y1, x2, y2] in pixels of the upright image. An annotation is { label, box }.

const MIN_BOX_SIDE = 2;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const roundBox = (box) => box.map((value) => Math.round(value * 100) / 100);
const getArea = (box) => (box[2] - box[0]) * (box[3] - box[1]);
const getLongSide = (box) => Math.max(box[2] - box[0], box[3] - box[1]);
const denormalizeBox = (box, size) => box.map((value, edge) => value * size[edge % 2]);
const padBox = (box, margin) => box.map((value, edge) => value + (edge < 2 ? -margin : margin));
const containsPoint = (box, [x, y]) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3];
const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

function computeIou(a, b) {
  const width = Math.min(a[2], b[2]) - Math.max(a[0], b[0]);
  const height = Math.min(a[3], b[3]) - Math.max(a[1], b[1]);
  return width > 0 && height > 0 ? (width * height) / (getArea(a) + getArea(b) - width * height) : 0;
}

const isSameObject = (a, b) => a.label === b.label && computeIou(a.box, b.box) > data.sameObjectIou;
const isSameBox = (a, b) =>
  a.box[0] === b.box[0] && a.label === b.label && a.box.every((value, edge) => value === b.box[edge]);

/** `box` with the coordinates at `edges` moved by `offset`, as far as the image and the opposite edges allow. */
function moveEdges(box, edges, offset, imageSize) {
  const getRange = (edge) => {
    const opposite = (edge + 2) % 4;
    const limits = [0, imageSize[edge % 2]];
    if (!edges.includes(opposite)) limits[edge < 2 ? 1 : 0] = box[opposite] + (edge < 2 ? -1 : 1) * MIN_BOX_SIDE;
    return limits.map((limit) => limit - box[edge]);
  };
  const allowed = offset.map((requested, axis) =>
    edges.filter((edge) => edge % 2 === axis).reduce((value, edge) => clamp(value, ...getRange(edge)), requested),
  );
  return roundBox(box.map((value, edge) => (edges.includes(edge) ? value + allowed[edge % 2] : value)));
}

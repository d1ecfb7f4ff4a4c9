// Drawing the boxes on the canvas above the image.

// With more boxes in view, only the selected and the hovered one get a caption, and the lines are thinner.
const MAX_CAPTIONED_BOXES = 14;
const HANDLE_RADIUS = 4.5;
const CORNER_EDGES = [
  [0, 1],
  [2, 1],
  [0, 3],
  [2, 3],
];
const LINE_DASHES = { open: [6, 4], checked: [], rejected: [2, 4] };
const REJECTED_COLOR = "#ff8080";

const getAnnotationColor = ({ label, state }) => (state === "rejected" ? REJECTED_COLOR : getColor(label));

/** A dark line under the colored one keeps it visible on any background. */
function strokeBoxes(context, boxes, color, lineWidth, dash) {
  for (const [style, width, pattern] of [
    ["#0009", lineWidth + 1.5, []],
    [color, lineWidth, dash],
  ]) {
    Object.assign(context, { strokeStyle: style, lineWidth: width }).setLineDash(pattern);
    for (const [x1, y1, x2, y2] of boxes.map(toViewerBox)) context.strokeRect(x1, y1, x2 - x1, y2 - y1);
  }
}

function drawCaption(context, annotation) {
  const { label, state, score } = annotation;
  const [left, top] = toViewerBox(annotation.box);
  const height = 18;
  const text = `${label} ${state === "open" ? score.toFixed(2) : state === "checked" ? "✓" : "✕"}`;
  const width = context.measureText(text).width + 10;
  const x = clamp(left - 1, 0, viewport.size[0] - width);
  const y = Math.max(0, top - height - 3);
  context.fillStyle = "#111317d9";
  context.fillRect(x, y, width, height);
  context.fillStyle = getAnnotationColor(annotation);
  context.fillText(text, x + 5, y + 13);
}

function drawHandles(context, box) {
  const corners = toViewerBox(box);
  Object.assign(context, { fillStyle: "white", strokeStyle: "black", lineWidth: 1 }).setLineDash([]);
  for (const [x, y] of CORNER_EDGES) {
    const square = [corners[x] - HANDLE_RADIUS, corners[y] - HANDLE_RADIUS, 2 * HANDLE_RADIUS, 2 * HANDLE_RADIUS];
    context.fillRect(...square);
    context.strokeRect(...square);
  }
}

function drawAnnotations(context) {
  const view = getVisibleBox();
  const selection = getSelection();
  const { gesture, hovered } = pointer;
  const inView = listVisibleAnnotations().filter(({ box }) => computeIou(box, view) > 0);
  const isCrowded = inView.length > MAX_CAPTIONED_BOXES;
  const lineWidth = isCrowded ? 1.5 : 2;
  const plain = inView.filter((annotation) => annotation !== selection && annotation !== hovered);
  for (const group of Map.groupBy(plain, ({ label, state }) => `${state} ${label}`).values()) {
    strokeBoxes(
      context,
      group.map(({ box }) => box),
      getAnnotationColor(group[0]),
      lineWidth,
      LINE_DASHES[group[0].state],
    );
  }
  if (!isCrowded) for (const annotation of plain) drawCaption(context, annotation);

  const edited = selection && {
    ...selection,
    box: gesture?.type === "edit" && gesture.box ? gesture.box : selection.box,
  };
  for (const annotation of [hovered !== selection && inView.includes(hovered) && hovered, edited].filter(Boolean)) {
    strokeBoxes(context, [annotation.box], getAnnotationColor(annotation), 3, LINE_DASHES[annotation.state]);
    drawCaption(context, annotation);
  }
  if (edited) drawHandles(context, edited.box);
}

function renderOverlay() {
  const canvas = $("overlay");
  const [width, height] = viewport.size.map((side) => Math.round(side * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  const { image } = editor;
  context.reset();
  if (!image) return;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "600 12px system-ui, sans-serif";
  if (editor.showsRegions)
    strokeBoxes(
      context,
      image.regions.map((box) => denormalizeBox(box, image.size)),
      "white",
      1,
      [],
    );
  if (editor.showsBoxes) drawAnnotations(context);
  const draft = pointer.gesture?.type === "draw" ? pointer.gesture.box : suggestions.preview;
  if (draft) strokeBoxes(context, [draft], "white", 1.5, [2, 3]);
}

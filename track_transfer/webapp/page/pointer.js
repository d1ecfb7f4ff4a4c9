// Mouse, pen and touch on the viewer: click, draw, move, resize, pan and pinch.

// In screen pixels, by pointer type: how far a press moves before it is a drag, and how near a handle it must be.
const DRAG_THRESHOLDS = { mouse: 4, pen: 6, touch: 10 };
const HANDLE_TOLERANCES = { mouse: 9, pen: 12, touch: 22 };
const ALL_EDGES = [0, 1, 2, 3];
const PRIMARY_BUTTON = 0;
const SECONDARY_BUTTON = 2;
const WHEEL_ZOOM_RATE = 0.002;
const TRACKPAD_PINCH_ZOOM_RATE = 0.01;
const pointer = { positions: new Map(), gesture: null, hovered: null };

function getViewerPoint({ clientX, clientY }) {
  const { left, top } = $("overlay").getBoundingClientRect();
  return [clientX - left, clientY - top];
}

/** The smallest box at the point, so that a box inside another can be reached. */
function findAnnotationAt(viewerPoint) {
  const isHit = ({ box }) => containsPoint(padBox(toViewerBox(box), 2), viewerPoint);
  const hits = editor.showsBoxes ? listVisibleAnnotations().filter(isHit) : [];
  return hits.sort((a, b) => getArea(a.box) - getArea(b.box))[0];
}

/** The edges that the selected box's nearest handle moves. Handles take precedence over any box above them. */
function findHandleAt(viewerPoint, pointerType) {
  const selection = getSelection();
  if (!selection || !editor.showsBoxes) return undefined;
  const box = toViewerBox(selection.box);
  const measure = ([x, y]) => computeDistance([box[x], box[y]], viewerPoint);
  const [nearest] = CORNER_EDGES.toSorted((a, b) => measure(a) - measure(b));
  return measure(nearest) <= (HANDLE_TOLERANCES[pointerType] ?? HANDLE_TOLERANCES.mouse) ? nearest : undefined;
}

const getEffectiveTool = (event) => (event.shiftKey ? "add" : editor.tool);

/** What a drag from this press would do. A press that does not move is a click. */
function createGesture(event, start) {
  const tool = getEffectiveTool(event);
  const selection = getSelection();
  if (event.button !== PRIMARY_BUTTON || tool === "pan" || tool === "erase") return { type: "pan" };
  const edges = event.shiftKey ? undefined : findHandleAt(start, event.pointerType);
  if (edges) return { type: "edit", target: selection, edges };
  if (tool === "add") return { type: "draw" };
  const isOnSelection = selection && editor.showsBoxes && containsPoint(toViewerBox(selection.box), start);
  const target = isOnSelection ? selection : findAnnotationAt(start);
  return target ? { type: "edit", target, edges: ALL_EDGES } : { type: "draw" };
}

/** The midpoint of the first two pointers, and their distance. */
function measurePinch() {
  const [a, b] = pointer.positions.values();
  return { center: [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], distance: Math.max(1, computeDistance(a, b)) };
}

function cancelGesture() {
  pointer.positions.clear();
  Object.assign(pointer, { gesture: null, hovered: null });
  schedulePreview(null);
}

function handlePointerDown(event) {
  if (!editor.image) return;
  const start = getViewerPoint(event);
  $("overlay").setPointerCapture(event.pointerId);
  pointer.positions.set(event.pointerId, start);
  schedulePreview(null);
  if (pointer.positions.size === 1) {
    pointer.gesture = { ...createGesture(event, start), start, anchor: toImagePoint(start), button: event.button };
  } else {
    // A second finger discards whatever the first one began.
    const { center, distance } = measurePinch();
    pointer.gesture = {
      type: "pinch",
      anchor: toImagePoint(center),
      scalePerPixel: viewport.scale / distance,
      isDrag: true,
    };
  }
}

function handleHover(event) {
  const viewerPoint = getViewerPoint(event);
  const point = toImagePoint(viewerPoint);
  const tool = getEffectiveTool(event);
  const edges = ["select", "add"].includes(tool) && findHandleAt(viewerPoint, event.pointerType);
  pointer.hovered = findAnnotationAt(viewerPoint);
  const wouldAdd = tool === "add" || (tool === "select" && !pointer.hovered);
  schedulePreview(wouldAdd && !edges && containsPoint([0, 0, ...editor.image.size], point) ? point : null);
  const resizeCursor = edges && ((edges[0] + edges[1]) % 4 === 1 ? "nwse-resize" : "nesw-resize");
  $("overlay").style.cursor = resizeCursor || (tool === "pan" ? "grab" : wouldAdd ? "crosshair" : "pointer");
  renderOverlay();
}

function handlePointerMove(event) {
  const { gesture, positions } = pointer;
  if (!editor.image) return;
  if (!positions.has(event.pointerId)) return event.pointerType === "touch" || handleHover(event);
  const viewerPoint = getViewerPoint(event);
  const point = toImagePoint(viewerPoint);
  positions.set(event.pointerId, viewerPoint);
  gesture.isDrag ||=
    computeDistance(viewerPoint, gesture.start) > (DRAG_THRESHOLDS[event.pointerType] ?? DRAG_THRESHOLDS.mouse);
  if (!gesture.isDrag) return;
  if (gesture.type === "pinch" && positions.size > 1) {
    const { center, distance } = measurePinch();
    setViewport(gesture.scalePerPixel * distance, gesture.anchor, center);
  } else if (gesture.type === "pan") {
    setViewport(viewport.scale, gesture.anchor, viewerPoint);
  } else if (gesture.type === "edit") {
    const offset = point.map((value, axis) => value - gesture.anchor[axis]);
    editor.selection = gesture.target;
    gesture.box = moveEdges(gesture.target.box, gesture.edges, offset, editor.image.size);
  } else if (gesture.type === "draw") {
    const corners = [Math.min, Math.max].flatMap((pick) =>
      point.map((value, axis) => pick(value, gesture.anchor[axis])),
    );
    gesture.box = clampToImage(corners);
  }
  renderLayers();
  renderOverlay();
}

function handleClick(event, { start, anchor, button }) {
  const tool = button === SECONDARY_BUTTON ? "erase" : getEffectiveTool(event);
  const target = findAnnotationAt(start);
  if (tool === "pan" || ![PRIMARY_BUTTON, SECONDARY_BUTTON].includes(button)) return;
  if (tool === "erase") return target && setAnnotationState(target, "rejected");
  const wouldAdd = data.live && (tool === "add" || !target) && containsPoint([0, 0, ...editor.image.size], anchor);
  if (wouldAdd) trackPendingClick(addBoxAtPoint(anchor));
  else editor.selection = target;
}

function handlePointerUp(event) {
  const { gesture, positions } = pointer;
  if (!positions.delete(event.pointerId) || positions.size) return;
  pointer.gesture = null;
  const { type, box, target, isDrag } = gesture;
  if (!isDrag) handleClick(event, gesture);
  else if (type === "edit") replaceAnnotation(target, { ...target, box, state: "checked" });
  else if (type === "draw" && Math.min(box[2] - box[0], box[3] - box[1]) >= MIN_BOX_SIDE) addBox(box);
  render();
}

function handleWheel(event) {
  event.preventDefault();
  if (!editor.image || pointer.gesture) return;
  // Browsers report a trackpad pinch as a wheel event with ctrlKey.
  const rate = event.ctrlKey ? TRACKPAD_PINCH_ZOOM_RATE : WHEEL_ZOOM_RATE;
  zoomBy(Math.exp(-rate * clamp(event.deltaY, -150, 150)), getViewerPoint(event));
  renderLayers();
  renderOverlay();
}

function bindPointerEvents() {
  const cancel = () => {
    cancelGesture();
    renderOverlay();
  };
  populateElement(
    $("overlay"),
    {
      onpointerdown: handlePointerDown,
      onpointermove: (event) => void handlePointerMove(event),
      onpointerup: handlePointerUp,
      onpointercancel: cancel,
      onpointerleave: () => void (pointer.gesture || cancel()),
      // Keys are meant for the image from here on, not for the name filter.
      onpointerenter: () => document.activeElement.blur(),
      oncontextmenu: (event) => event.preventDefault(),
    },
    [],
  );
  $("overlay").addEventListener("wheel", handleWheel, { passive: false });
}

// Zoom and pan. A point's position in the viewer is its position in the image, times `scale`, plus `offset`.

const FIT_MARGIN = 12;
const MAX_SCALE = 40;
const PIXELATED_SCALE = 4;
const viewport = { scale: 1, offset: [0, 0], size: [0, 0], isFitted: true };

const toViewerBox = (box) => box.map((value, edge) => value * viewport.scale + viewport.offset[edge % 2]);
const toImagePoint = (point) => point.map((value, axis) => (value - viewport.offset[axis]) / viewport.scale);
const clampToImage = (values) => values.map((value, index) => clamp(value, 0, editor.image.size[index % 2]));
const getVisibleBox = () => clampToImage([...toImagePoint([0, 0]), ...toImagePoint(viewport.size)]);
const getViewerCenter = () => viewport.size.map((side) => side / 2);
const computeFitScale = (box) =>
  Math.min(...viewport.size.map((side, axis) => Math.max(1, side - 2 * FIT_MARGIN) / (box[axis + 2] - box[axis])));

/** Puts `imagePoint` at `viewerPoint`, as far as that keeps the image in view. */
function setViewport(scale, imagePoint, viewerPoint) {
  const { size } = editor.image;
  const minScale = computeFitScale([0, 0, ...size]);
  viewport.scale = clamp(scale, minScale, Math.max(minScale, MAX_SCALE));
  viewport.isFitted = viewport.scale === minScale;
  viewport.offset = size.map((side, axis) => {
    const slack = viewport.size[axis] - side * viewport.scale;
    const requested = viewerPoint[axis] - imagePoint[axis] * viewport.scale;
    return clamp(requested, Math.min(slack / 2, slack - FIT_MARGIN), Math.max(slack / 2, FIT_MARGIN));
  });
}

function fitImage() {
  setViewport(
    0,
    editor.image.size.map((side) => side / 2),
    getViewerCenter(),
  );
}

function zoomBy(factor, viewerPoint = getViewerCenter()) {
  setViewport(viewport.scale * factor, toImagePoint(viewerPoint), viewerPoint);
}

function zoomToBox(box) {
  const view = padBox(box, Math.max(getLongSide(box), 40) / 2);
  setViewport(computeFitScale(view), [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2], getViewerCenter());
}

function resizeViewport() {
  const { clientWidth, clientHeight } = $("viewer");
  if (!clientWidth) return; // Another view is shown.
  viewport.size = [clientWidth, clientHeight];
  if (editor.image && viewport.isFitted) fitImage();
}

function createHeatmap(encoded) {
  const cells = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  const side = Math.sqrt(cells.length);
  const canvas = html("canvas", { class: "heatmap", width: side, height: side });
  // From translucent dark blue at 0, through red, to yellow at 1.
  const toRgba = (value) => [20 + 470 * value, 10 + 440 * (value - 0.5), 70 - 50 * value, 170 - 30 * value];
  const pixels = Uint8ClampedArray.from([...cells].flatMap((cell) => toRgba(cell / 255)));
  canvas.getContext("2d").putImageData(new ImageData(pixels, side), 0, 0);
  return canvas;
}

/** The preview, then the full image once the zoom exceeds the preview's resolution, then the heat map. */
function renderLayers() {
  const { image } = editor;
  const longSide = Math.max(...image.size);
  const layers = $("layers");
  // New elements for each image, so that its boxes are never drawn over the previous image's pixels.
  renderChildren(layers, [image], () => [
    html("img", { id: "preview", src: getImageUrl("photos", image), alt: "" }),
    html("div"),
    html("div"),
  ]);
  const [, fullLayer, heatmapLayer] = layers.children;
  if (
    longSide > data.previewSide &&
    !viewport.isFitted &&
    longSide * viewport.scale * devicePixelRatio > data.previewSide
  ) {
    renderChildren(fullLayer, [], () => html("img", { id: "full-image", src: getImageUrl("full", image), alt: "" }));
  }
  const heatmap = image.heatmaps.find(([label]) => label === editor.selection?.label) ?? image.heatmaps[0];
  renderChildren(
    heatmapLayer,
    [editor.showsHeatmap && heatmap],
    () => editor.showsHeatmap && heatmap && createHeatmap(heatmap[1]),
  );
  const [left, top, right, bottom] = toViewerBox([0, 0, ...image.size]);
  layers.style.cssText = `left: ${left}px; top: ${top}px; width: ${right - left}px; height: ${bottom - top}px`;
  layers.classList.toggle("pixelated", viewport.scale >= PIXELATED_SCALE && !viewport.isFitted);
}

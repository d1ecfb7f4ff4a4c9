// Creating elements. Strings only ever become text nodes, so no name is parsed as markup.

const $ = (id) => document.getElementById(id);
const imagesByName = new Map(data.images.map((image) => [image.name, image]));
const findClass = (label) => data.classes.find(({ name }) => name === label);
const getColor = (label) => `rgb(${findClass(label)?.color ?? "255,255,255"})`;
const getImageUrl = (directory, { digest }) => `${directory}/${digest}.jpg`;
const formatCount = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const renderedDependencies = new WeakMap();

/** Rebuilds the children only if a dependency changed, so that scrolling, focus and a click in progress survive. */
function renderChildren(element, dependencies, createChildren) {
  const previous = renderedDependencies.get(element);
  if (previous?.length === dependencies.length && previous.every((value, index) => value === dependencies[index]))
    return;
  renderedDependencies.set(element, dependencies);
  element.replaceChildren(...[createChildren()].flat(2).filter(Boolean));
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function renderClassOptions(select, value, emptyOption) {
  renderChildren(select, [data.classes], () => [
    emptyOption && html("option", { value: "" }, emptyOption),
    data.classes.map(({ name }) => html("option", { value: name }, name)),
  ]);
  if (select.value !== value) select.value = value;
}

/** A small image with the outlines of `annotations`, cropped to the box `view`. */
function createThumbnail(href, [width, height], annotations, view = [0, 0, width, height]) {
  const outlines = [...Map.groupBy(annotations, ({ label }) => label)].map(([label, group]) =>
    svg("path", {
      class: "outline",
      stroke: getColor(label),
      d: group.map(({ box: [x1, y1, x2, y2] }) => `M${x1} ${y1}H${x2}V${y2}H${x1}Z`).join(""),
    }),
  );
  const [x, y] = view;
  const viewWidth = view[2] - x;
  const viewHeight = view[3] - y;
  const viewBox = `${x} ${y} ${viewWidth} ${viewHeight}`;
  // The inner element clips what the outer one would show in its margins.
  const clipped = svg(
    "svg",
    { x, y, width: viewWidth, height: viewHeight, viewBox },
    svg("image", { href, width, height, preserveAspectRatio: "none" }),
    outlines,
  );
  return svg("svg", { class: "thumbnail", viewBox }, clipped);
}

/** A square around the annotation, with some context. */
function createCrop(image, annotation) {
  const { box } = annotation;
  const center = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];
  const view = padBox([...center, ...center], 0.62 * getLongSide(box) + 4);
  return createThumbnail(getImageUrl("photos", image), image.size, [annotation], view);
}

function createFrameThumbnail(video, frameIndex) {
  const annotations = video.frames[frameIndex].map((box) => ({ box, label: video.label }));
  return createThumbnail(`frames/${video.digest}-${frameIndex}.jpg`, video.size, annotations);
}

let noticeTimer;

function showNotice(message, durationSeconds = 5) {
  $("notice").replaceChildren(message);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => $("notice").replaceChildren(), 1000 * durationSeconds);
}

const STORAGE_PREFIX = `track_transfer/${data.run.id}/`;

/** One key for each decision keeps every write small, and keeps two tabs from overwriting each other. */
function writeStorage(key, value) {
  try {
    if (value === undefined) localStorage.removeItem(STORAGE_PREFIX + key);
    else localStorage.setItem(STORAGE_PREFIX + key, JSON.stringify(value));
  } catch {
    if (!data.live) showNotice("This browser cannot store more decisions. Save them before you leave the page.", 15);
  }
}

/** The [key, value] pairs whose key starts with `prefix`. There are none if the browser's storage is disabled. */
function readStorage(prefix) {
  try {
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(STORAGE_PREFIX + prefix))
      .map((key) => [key.slice(STORAGE_PREFIX.length), JSON.parse(localStorage.getItem(key))]);
  } catch {
    return [];
  }
}

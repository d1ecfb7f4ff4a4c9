// The queue of images, the least certain first.

const ROW_HEIGHT = 64;
const STATUS_FILTERS = {
  "All images": () => true,
  "Not finished": (image) => !isImageFinished(image),
  "A tag lacks a box": (image) => getImageState(image).missingTags.length > 0,
  "Several boxes": (image) => getImageState(image).active.length > 1,
  "Finished or edited": (image) => getImageState(image).isEdited,
  Negatives: (image) => image.tags?.length === 0,
  Untagged: (image) => image.tags === null,
};
const DEFAULT_FILTERS = { label: "", status: "All images", text: "" };
const filters = { ...DEFAULT_FILTERS };
let queue = [];

function sortByPriority(images) {
  const keyed = images.map((image) => [isImageFinished(image) ? -1 : image.priority, image]);
  return keyed.sort((a, b) => b[0] - a[0]).map(([, image]) => image);
}

function applyFilters(preferredImage) {
  const { label, status } = filters;
  const text = filters.text.trim().toLowerCase();
  const hasClass = (image) => image.tags?.includes(label) || getImageState(image).active.some((a) => a.label === label);
  const isMatch = (image) => image.name.toLowerCase().includes(text) && (!label || hasClass(image));
  queue = sortByPriority(data.images.filter((image) => isMatch(image) && STATUS_FILTERS[status](image)));
  $("rows").style.height = `${queue.length * ROW_HEIGHT}px`;
  showImage(queue.includes(preferredImage) ? preferredImage : queue[0]);
}

/** The open image and those before it keep their positions, so that going back retraces the user's steps. */
function sortRemainingImages() {
  const start = queue.indexOf(editor.image) + 1;
  queue = [...queue.slice(0, start), ...sortByPriority(queue.slice(start))];
}

function listUpcomingImages(count) {
  const index = Math.max(0, queue.indexOf(editor.image));
  return queue.slice(index, index + count);
}

function showImage(image) {
  openImage(image);
  const index = queue.indexOf(image);
  const list = $("list");
  list.scrollTop = clamp(list.scrollTop, (index + 3) * ROW_HEIGHT - list.clientHeight, (index - 1) * ROW_HEIGHT);
  for (const upcoming of listUpcomingImages(3)) new Image().src = getImageUrl("photos", upcoming);
  writeStorage("position", { filters, image: image?.name });
}

function jumpToImage(image) {
  setView("images");
  if (queue.includes(image)) return showImage(image);
  Object.assign(filters, DEFAULT_FILTERS);
  applyFilters(image);
}

function stepImage(step) {
  const next = queue[queue.indexOf(editor.image) + step];
  if (next) showImage(next);
  else showNotice(`This is the ${step > 0 ? "last" : "first"} image in the list.`, 2);
}

function showNextUnfinishedImage() {
  const index = queue.indexOf(editor.image);
  const isOpen = (image) => !isImageFinished(image);
  const next = queue.slice(index + 1).find(isOpen) ?? queue.find(isOpen);
  if (next) showImage(next);
  else showNotice("Every image in the list is finished.", 3);
}

const formatTags = ({ tags }) => (tags ? tags.join(", ") || "none of the classes" : "untagged");

function createRowContent(image, { active, isFinished, isEdited }) {
  const status = isFinished ? "✓" : isEdited ? "edited" : "";
  return [
    createThumbnail(getImageUrl("thumbs", image), image.size, active),
    html(
      "div",
      {},
      html("b", {}, image.name),
      html("small", {}, `${formatCount(active.length, "box", "boxes")} · ${formatTags(image)}`),
    ),
    html("span", { class: `status ${isFinished ? "good" : ""}` }, status),
  ];
}

let rowsByImage = new Map();

/** Only the visible rows exist, so the length of the queue costs nothing. */
function renderImageList() {
  const { scrollTop } = $("list");
  const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - 1);
  const visible = queue.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT) + 1);
  const previousRows = rowsByImage;
  const createRow = (image) =>
    $("rows").appendChild(
      html("div", {
        class: "row",
        title: image.name,
        onclick: () => {
          showImage(image);
          document.body.dataset.drawer = "";
        },
      }),
    );
  rowsByImage = new Map(visible.map((image) => [image, previousRows.get(image) ?? createRow(image)]));
  for (const [image, row] of previousRows) if (!rowsByImage.has(image)) row.remove();
  visible.forEach((image, index) => {
    const row = rowsByImage.get(image);
    const state = getImageState(image);
    row.style.cssText = `top: ${(first + index) * ROW_HEIGHT}px; height: ${ROW_HEIGHT}px`;
    row.classList.toggle("selected", image === editor.image);
    renderChildren(row, [state], () => createRowContent(image, state));
  });
}

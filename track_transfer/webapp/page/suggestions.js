// What the live server's model offers: new predictions, the box of a clicked object, and similar objects.

const HOVER_DELAY_MS = 70;
const suggestions = {
  status: "",
  extents: null,
  pendingClicks: new Set(),
  preview: null,
  hoverTimer: null,
  hoverRequestId: 0,
};

function setClasses(classes) {
  data.classes = classes.map((entry) => findClass(entry.name) ?? entry);
  editor.activeLabel ??= classes[0].name;
}

function applyModelUpdate({ classes, status, predictions }) {
  if (classes) setClasses(classes);
  if (status) {
    const ratings = { ...data.ratings, ...status.ratings };
    const { activity, finished_count: finishedCount } = status;
    if (JSON.stringify(ratings) !== JSON.stringify(data.ratings)) data.ratings = ratings;
    suggestions.status = activity
      ? `${activity}…`
      : finishedCount
        ? `learned from ${formatCount(finishedCount, "image")}`
        : "";
  }
  for (const { name, boxes, priority } of predictions) {
    const image = imagesByName.get(name);
    // The boxes of the open image change only when the user asks.
    Object.assign(image, { priority }, image === editor.image ? { newerBoxes: boxes } : { boxes });
  }
  if (predictions.length) sortRemainingImages();
}

function applyNewerBoxes(image) {
  image.boxes = image.newerBoxes ?? image.boxes;
  image.newerBoxes = null;
}

function hasNewerBoxes() {
  const { image } = editor;
  const newer = image?.newerBoxes;
  if (!newer || isImageFinished(image)) return false;
  return newer.length !== image.boxes.length || newer.some((a, index) => !isSameBox(a, image.boxes[index]));
}

/** The server avoids the objects that already have a box. */
function requestSuggestions(endpoint, image, fields) {
  const existing = getImageState(image).active.map(({ box }) => box);
  return postJson(endpoint, { image: image.name, existing, ...fields });
}

function trackPendingClick(request) {
  suggestions.pendingClicks.add(request);
  request.then(() => suggestions.pendingClicks.delete(request));
}

async function addBoxAtPoint(point) {
  const { image, activeLabel: label } = editor;
  if (!label) return showClassDialog();
  try {
    const { boxes } = await requestSuggestions("extents", image, { label, point });
    // On another image, the user would not see the box that a late response adds.
    if (editor.image !== image) return showNotice(`The click on ${image.name} came too late to add a box.`);
    if (!boxes.length) return showNotice("No object found there. Drag to draw its box.", 3);
    replaceAnnotation(null, { label, box: boxes[0], state: "checked" });
    suggestions.extents = { image, boxes };
    render();
  } catch (error) {
    showNotice(`${error.message} Drag to draw the box.`);
  }
}

/** The index of the selected box among the extents of the last click, or -1. */
function getExtentIndex() {
  const selection = getSelection();
  const { image, boxes } = suggestions.extents ?? {};
  return selection && image === editor.image
    ? boxes.findIndex((box) => isSameBox({ ...selection, box }, selection))
    : -1;
}

function cycleExtent(step) {
  const { boxes } = suggestions.extents;
  updateSelection({ box: boxes.at((getExtentIndex() + step) % boxes.length) });
}

/** Shows the box that a click at `point` would add, once the pointer rests. With null, only hides the last one. */
function schedulePreview(point) {
  clearTimeout(suggestions.hoverTimer);
  const requestId = ++suggestions.hoverRequestId;
  const { image, activeLabel: label } = editor;
  suggestions.preview = null;
  if (!point || !label || !data.live || backend.error) return;
  suggestions.hoverTimer = setTimeout(async () => {
    const { boxes } = await requestSuggestions("extents", image, { label, point }).catch(() => ({ boxes: [] }));
    if (requestId !== suggestions.hoverRequestId) return;
    suggestions.preview = boxes[0];
    renderOverlay();
  }, HOVER_DELAY_MS);
}

async function findSimilar() {
  const { image } = editor;
  const { label, box } = getSelection();
  try {
    const { boxes } = await requestSuggestions("similar", image, { label, box });
    if (editor.image !== image) return;
    const before = image.boxes;
    const after = [...before, ...boxes];
    const { annotations, active, isFinished } = getImageState(image);
    const showBoxes = (restored) => () => {
      jumpToImage(image);
      image.boxes = restored;
    };
    if (boxes.length) {
      // A finished image shows no unchecked boxes, so it is reopened.
      const changes = isFinished ? [createImageChange(image, annotations, false)] : [];
      commitChanges(changes, { onUndo: showBoxes(before), onRedo: showBoxes(after) });
      image.boxes = after;
    }
    const addedCount = getImageState(image).active.length - active.length;
    showNotice(addedCount ? `Found ${addedCount} more. Reject the wrong ones, then finish.` : "Found no more.", 3);
    render();
  } catch (error) {
    showNotice(error.message);
  }
}

function renderExtents() {
  const index = getExtentIndex();
  const label = editor.selection?.label;
  const { image, boxes } = suggestions.extents ?? {};
  renderChildren($("extents"), index < 0 ? [] : [boxes, index, label], () =>
    index < 0
      ? html("span", { class: "muted" }, "Click an object to box it. Right-click a box, or use Erase, to reject it.")
      : [
          html("span", { class: "muted" }, "Other extents", html("kbd", {}, "E")),
          boxes.map((box, position) =>
            html(
              "button",
              {
                class: "crop",
                "aria-label": `Extent ${position + 1}`,
                "aria-pressed": position === index,
                onclick: () => updateSelection({ box }),
              },
              createCrop(image, { label, box }),
            ),
          ),
        ],
  );
}

function showClassDialog() {
  $("class-form").reset();
  setText($("class-error"), "");
  $("class-dialog").showModal();
}

async function submitClass(event) {
  if (event.submitter === $("cancel-class")) return;
  event.preventDefault();
  try {
    const { name, classes } = await postJson("classes", { name: $("class-name").value });
    setClasses(classes);
    editor.activeLabel = name;
    $("class-dialog").close();
    render();
  } catch (error) {
    setText($("class-error"), error.message);
  }
}

// An image's boxes after the user's decision on it. The rules are those of labeling/corrections.py.

const imageStates = new WeakMap();

/** `annotations` each have a `state`: open, checked or rejected. `missingTags` are the tags that lack a box. */
function getImageState(image) {
  const inputs = [getDecision(IMAGE_KIND, image), image.boxes, data.classes];
  const cached = imageStates.get(image);
  if (cached?.inputs.every((value, index) => value === inputs[index])) return cached;
  imageStates.set(image, { inputs, ...computeImageState(image, inputs[0]) });
  return imageStates.get(image);
}

function computeImageState(image, decision) {
  const { tags = [], checked = [], rejected = [] } = decision;
  const currentTags = image.tags ?? tags;
  const isApplicable = ({ label }) => findClass(label) && (currentTags.includes(label) || !tags.includes(label));
  const withState = (annotations, state) => annotations.map((annotation) => ({ ...annotation, state }));
  const decided = [...withState(checked, "checked"), ...withState(rejected, "rejected")].filter(isApplicable);
  const settled = listSettledClasses(image, decision);
  const open = image.boxes.filter((a) => !settled.includes(a.label) && !decided.some((b) => isSameObject(a, b)));
  const annotations = [...decided, ...withState(open, "open")].sort(
    (a, b) => a.box[0] - b.box[0] || a.box[1] - b.box[1],
  );
  const active = annotations.filter(({ state }) => state !== "rejected");
  return {
    annotations,
    active,
    missingTags: currentTags.filter((tag) => !settled.includes(tag) && !active.some(({ label }) => label === tag)),
    isFinished: isImageFinished(image, decision),
    isEdited: settled.length > 0 || decided.length > 0,
  };
}

/** The classes that have no objects but the checked ones. A tag that was added after the decision reopens its class. */
function listSettledClasses(image, { complete, complete_classes = [], tags = [], checked = [] }) {
  const isReopened = (name) =>
    image.tags?.includes(name) && !tags.includes(name) && !checked.some(({ label }) => label === name);
  const names = data.classes.map(({ name }) => name);
  return names.filter((name) => (complete || complete_classes.includes(name)) && !isReopened(name));
}

function isImageFinished(image, decision = getDecision(IMAGE_KIND, image)) {
  return (
    Boolean(decision.complete || decision.complete_classes?.length) &&
    listSettledClasses(image, decision).length === data.classes.length
  );
}

/**
 * The change that makes `annotations` the image's boxes. Boxes of classes that this run lacks stay in the file.
 * Without `complete`, the classes that are settled stay so.
 */
function createImageChange(image, annotations, complete) {
  const previous = getDecision(IMAGE_KIND, image);
  const completion =
    complete === undefined && !isImageFinished(image)
      ? { complete: false, complete_classes: listSettledClasses(image, previous) }
      : { complete: complete ?? true };
  const listBoxes = (state) => [
    ...annotations.filter((annotation) => annotation.state === state).map(({ label, box }) => ({ label, box })),
    ...(previous[state] ?? []).filter(({ label }) => !findClass(label)),
  ];
  const fields = { tags: image.tags ?? [], checked: listBoxes("checked"), rejected: listBoxes("rejected") };
  return [IMAGE_KIND, image, { ...fields, ...completion }];
}

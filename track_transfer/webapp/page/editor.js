// The image being edited, its selection, and the edits to its boxes.

const NUDGE_STEPS_PER_VIEW = 160;
const editor = {
  image: null,
  selection: null,
  activeLabel: data.classes[0]?.name,
  tool: "select",
  isConfirmingAbsence: false,
  showsBoxes: true,
  showsRejected: false,
  showsHeatmap: false,
  showsRegions: false,
};

function listVisibleAnnotations() {
  const { annotations, active } = getImageState(editor.image);
  return editor.showsRejected ? annotations : active;
}

function getSelection() {
  if (!editor.image || !editor.selection) return undefined;
  return listVisibleAnnotations().find((annotation) => isSameBox(annotation, editor.selection));
}

function openImage(image) {
  if (image === editor.image) return;
  if (editor.image) applyNewerBoxes(editor.image);
  Object.assign(editor, { image, selection: null, isConfirmingAbsence: false, showsBoxes: true });
  cancelGesture();
  if (!image) return;
  const { active, missingTags } = getImageState(image);
  editor.selection = active[0];
  if (image.tags?.length && !image.tags.includes(editor.activeLabel)) editor.activeLabel = image.tags[0];
  editor.activeLabel = missingTags[0] ?? editor.activeLabel;
  fitImage();
}

/** Makes `annotations` the boxes of the open image, as one undo step that also restores the selection. */
function commitAnnotations(annotations, { selection = editor.selection, complete, extendsLastStep } = {}) {
  const { image, selection: previousSelection } = editor;
  const restoreView = (restored) => () => {
    jumpToImage(image);
    editor.selection = restored;
  };
  commitChanges([createImageChange(image, annotations, complete)], {
    onUndo: restoreView(previousSelection),
    onRedo: restoreView(selection),
    extendsLastStep,
  });
  Object.assign(editor, { selection, isConfirmingAbsence: false });
}

/** Replaces `previous`, which may be null. A predicted box that had to be changed is recorded as rejected. */
function replaceAnnotation(previous, replacement, options = {}) {
  const { annotations } = getImageState(editor.image);
  const others = annotations.filter((a) => !isSameBox(a, replacement) && !(previous && isSameBox(a, previous)));
  const wasWrong =
    previous && !isSameBox(previous, replacement) && editor.image.boxes.some((a) => isSameBox(a, previous));
  const rejected = wasWrong ? [{ ...previous, state: "rejected" }] : [];
  commitAnnotations([...others, ...rejected, replacement], { selection: replacement, ...options });
}

function updateSelection(fields, options) {
  const selection = getSelection();
  replaceAnnotation(selection, { ...selection, state: "checked", ...fields }, options);
}

/** Accepts or rejects. If that was the selected box, the selection moves on to the next unchecked one. */
function setAnnotationState(annotation, state) {
  const { active } = getImageState(editor.image);
  const index = active.indexOf(annotation);
  const following = [...active.slice(index + 1), ...active.slice(0, Math.max(0, index))];
  const next = following.find((other) => other.state === "open") ?? annotation;
  replaceAnnotation(
    annotation,
    { ...annotation, state },
    { selection: annotation === getSelection() ? next : editor.selection },
  );
}

function revealSelection() {
  const box = getSelection()?.box;
  const view = getVisibleBox();
  if (box && !(containsPoint(view, box.slice(0, 2)) && containsPoint(view, box.slice(2)))) zoomToBox(box);
}

function selectNextBox(step) {
  const annotations = listVisibleAnnotations();
  const index = annotations.indexOf(getSelection());
  editor.selection = annotations.at((index < 0 ? Math.min(step, 0) : index + step) % annotations.length);
  revealSelection();
}

function nudgeSelection(direction, edges, isRepeat) {
  const step = Math.max(1, Math.round(getLongSide(getVisibleBox()) / NUDGE_STEPS_PER_VIEW));
  const box = moveEdges(
    getSelection().box,
    edges,
    direction.map((sign) => sign * step),
    editor.image.size,
  );
  updateSelection({ box }, { extendsLastStep: isRepeat });
}

function addBox(box) {
  if (!editor.activeLabel) showClassDialog();
  else replaceAnnotation(null, { label: editor.activeLabel, box: roundBox(box), state: "checked" });
}

function addCenteredBox() {
  const view = getVisibleBox();
  addBox(view.map((value, edge) => value + (view[(edge + 2) % 4] - value) / 3));
}

function cycleSelectionClass(step) {
  const labels = [...new Set([...(editor.image.tags ?? []), ...data.classes.map(({ name }) => name)])];
  updateSelection({ label: labels.at((labels.indexOf(getSelection().label) + step) % labels.length) });
}

/** Finishing without a box for a tag makes the image a negative of that class, so it needs a confirmation. */
function finishImage() {
  const { image } = editor;
  const { annotations, missingTags } = getImageState(image);
  if (suggestions.pendingClicks.size) {
    // The box of a click that the server has not answered yet belongs to the finished image.
    Promise.all(suggestions.pendingClicks)
      .then(() => editor.image === image && finishImage())
      .then(render);
  } else if (!editor.showsBoxes) {
    editor.showsBoxes = true;
  } else if (missingTags.length && !editor.isConfirmingAbsence) {
    editor.isConfirmingAbsence = true;
    showNotice(`No box for ${missingTags.join(", ")}. Add one, or finish again to say that there is none.`);
  } else {
    commitAnnotations(
      annotations.map((a) => (a.state === "open" ? { ...a, state: "checked" } : a)),
      { complete: true },
    );
    showNextUnfinishedImage();
  }
}

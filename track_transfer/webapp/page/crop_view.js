// A grid of one class's unchecked boxes, the least certain first, to accept or reject many at a time.

const CROPS_PER_PAGE = 48;
// `page` is a snapshot of { image, annotation, isMarked }, so new predictions do not change it under the user.
const cropGrid = { label: null, page: [], offset: 0, totalCount: 0 };

function loadCropPage(label = cropGrid.label ?? editor.activeLabel, offset = 0) {
  const crops = data.images
    .filter((image) => image.boxes.some((annotation) => annotation.label === label))
    .flatMap((image) =>
      getImageState(image)
        .active.filter((annotation) => annotation.label === label && annotation.state === "open")
        .map((annotation) => ({ image, annotation, isMarked: false })),
    )
    .sort((a, b) => a.annotation.score - b.annotation.score);
  const start = offset < crops.length ? offset : 0;
  Object.assign(cropGrid, {
    label,
    offset: start,
    totalCount: crops.length,
    page: crops.slice(start, start + CROPS_PER_PAGE),
  });
  $("crops").scrollTop = 0;
}

function decideCrops(markedState, unmarkedState) {
  const snapshot = { ...cropGrid };
  const changes = [...Map.groupBy(cropGrid.page, ({ image }) => image)].map(([image, crops]) => {
    const decided = getImageState(image).annotations.filter(({ state }) => state !== "open");
    // Another tab may have decided on some of them since the page was loaded.
    const undecided = crops.filter(
      (crop) => !isImageFinished(image) && !decided.some((a) => isSameBox(a, crop.annotation)),
    );
    const added = undecided.map(({ annotation, isMarked }) => ({
      ...annotation,
      state: isMarked ? markedState : unmarkedState,
    }));
    return createImageChange(image, [...decided, ...added]);
  });
  const showNextPage = () => {
    setView("crops");
    loadCropPage(snapshot.label, snapshot.offset);
  };
  const restorePage = () => {
    setView("crops");
    Object.assign(cropGrid, snapshot);
  };
  commitChanges(changes, { onUndo: restorePage, onRedo: showNextPage });
  showNextPage();
}

function createCropButton(crop) {
  const toggleMark = ({ currentTarget }) => {
    crop.isMarked = !crop.isMarked;
    currentTarget.setAttribute("aria-pressed", crop.isMarked);
  };
  return html(
    "button",
    { class: "crop", title: crop.image.name, "aria-pressed": crop.isMarked, onclick: toggleMark },
    createCrop(crop.image, crop.annotation),
    html("small", {}, crop.annotation.score.toFixed(2)),
  );
}

function moveCropFocus([across, down]) {
  const buttons = [...$("crops").children];
  const index = buttons.indexOf(document.activeElement);
  const columnCount = buttons.filter(({ offsetTop }) => offsetTop === buttons[0].offsetTop).length;
  buttons[index < 0 ? 0 : index + across + down * columnCount]?.focus();
}

function renderCropView() {
  const { label, page, totalCount } = cropGrid;
  const markedCount = page.filter(({ isMarked }) => isMarked).length;
  renderClassOptions($("crop-class"), label ?? "");
  setText(
    $("crop-summary"),
    totalCount
      ? `${page.length} of ${totalCount} unchecked boxes. Click to mark: ${markedCount} marked.`
      : "This class has no unchecked boxes.",
  );
  renderChildren($("crops"), [page], () => page.map(createCropButton));
}

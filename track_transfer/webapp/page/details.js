// The panel beside the image: its summary, the classes with their ratings, and the frames that voted for a box.

function createImageSummary(image, { active, missingTags, isFinished }) {
  const checkedCount = active.filter(({ state }) => state === "checked").length;
  return [
    html("h2", {}, image.name),
    html("p", { class: "muted" }, `${image.size.join(" × ")} · ${formatTags(image)}`),
    html(
      "p",
      { id: "box-counts", class: isFinished ? "good" : "" },
      `${isFinished ? "Finished: " : ""}${checkedCount} checked, ${active.length - checkedCount} unchecked`,
    ),
    missingTags.length && html("p", { class: "warning" }, `Tagged ${missingTags.join(", ")}, but has no such box.`),
  ];
}

function createClassRow({ name }, index) {
  const quality = Object.hasOwn(data.ratings, name) ? data.ratings[name] : null;
  const isActive = name === editor.activeLabel;
  return html(
    "button",
    {
      class: "class-row",
      style: `--color: ${getColor(name)}`,
      "aria-pressed": isActive,
      onclick: () => {
        editor.activeLabel = name;
      },
    },
    html("b", {}, name),
    quality && html("span", { class: `status ${quality.rating}` }, quality.rating),
    index < 9 && html("kbd", {}, String(index + 1)),
    quality && isActive && html("p", { class: "muted" }, quality.reason),
  );
}

function createSourceFrames(prediction) {
  const sources = (prediction?.sources ?? []).map(([videoIndex, frameIndex]) => [data.videos[videoIndex], frameIndex]);
  const figures = sources
    .filter(([video, frameIndex]) => frameIndex in video.frames)
    .map(([video, frameIndex]) =>
      html(
        "figure",
        { class: isVideoRejected(video) ? "rejected" : "", title: video.name, onclick: () => jumpToVideo(video) },
        createFrameThumbnail(video, frameIndex),
        html("figcaption", {}, `${video.name.split("/").at(-1)} · ${frameIndex}`),
      ),
    );
  return figures.length
    ? [html("h3", {}, "Frames that voted for this box"), html("div", { class: "pairs" }, figures)]
    : [];
}

function renderDetails() {
  const { image } = editor;
  const state = image && getImageState(image);
  const selection = getSelection();
  renderChildren($("image-summary"), [state], () => image && createImageSummary(image, state));
  renderChildren($("class-list"), [data.classes, data.ratings, editor.activeLabel], () =>
    data.classes.map(createClassRow),
  );
  setText($("learner-status"), suggestions.status);
  const prediction = selection && image.boxes.find((annotation) => isSameObject(annotation, selection));
  renderChildren($("source-frames"), [prediction, decisionVersion], () => createSourceFrames(prediction));
}

function renderImageView() {
  renderClassOptions($("class-filter"), filters.label, "All classes");
  $("status-filter").value = filters.status;
  if ($("search").value !== filters.text) $("search").value = filters.text;
  renderClassOptions($("active-class"), editor.activeLabel ?? "");
  renderClassOptions($("box-class"), getSelection()?.label ?? "");
  $("box-class").disabled = !getSelection();
  $("viewer").classList.toggle("empty", !editor.image);
  renderImageList();
  renderDetails();
  if (data.live) renderExtents();
  if (editor.image) renderLayers();
  renderOverlay();
}

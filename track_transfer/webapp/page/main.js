// Startup and rendering. Every action changes the state, and then `render` updates the page from it.

const VIEW_RENDERERS = { images: renderImageView, crops: renderCropView, videos: renderVideoView };

const finishedImages = new Set();
let countedClasses = null;

/** Only the images with a new decision are checked again, unless the classes have changed. */
function countFinishedImages() {
  const names = countedClasses === data.classes ? changedNames : imagesByName.keys();
  for (const name of names) {
    const image = imagesByName.get(name);
    if (image && isImageFinished(image)) finishedImages.add(image);
    else finishedImages.delete(image);
  }
  countedClasses = data.classes;
  changedNames.clear();
  return finishedImages.size;
}

function renderHeader() {
  const finishedCount = countFinishedImages();
  const unsavedCount = backend.countUnsaved();
  const { error } = backend;
  setText($("finished-count"), `${finishedCount} of ${data.images.length} finished`);
  $("progress").style.width = `${(100 * finishedCount) / data.images.length}%`;
  setText($("save"), unsavedCount ? `Save (${unsavedCount})` : "Save");
  $("save").classList.toggle("primary", unsavedCount > 0);
  if (!data.live) return;
  $("save").hidden = !error;
  const advice = unsavedCount
    ? ` This browser keeps ${formatCount(unsavedCount, "unsaved decision")} for its next start.`
    : "";
  setText($("save-status"), error ? error + advice : unsavedCount ? "Saving…" : "Saved");
  $("save-status").className = error ? "warning" : "status good";
}

function render() {
  renderCommandButtons();
  VIEW_RENDERERS[getView()]();
  renderHeader();
}

function bindInput(id, handleValue) {
  $(id).oninput = ({ target }) => {
    handleValue(target.value);
    if (target.matches("select")) target.blur();
    render();
  };
}

function bindInputs() {
  for (const [id, field] of [
    ["class-filter", "label"],
    ["status-filter", "status"],
    ["search", "text"],
  ]) {
    bindInput(id, (value) => {
      filters[field] = value;
      applyFilters();
    });
  }
  bindInput("active-class", (label) => {
    editor.activeLabel = label;
  });
  bindInput("box-class", (label) => updateSelection({ label }));
  bindInput("crop-class", (label) => loadCropPage(label));
  bindInput("video-class", (label) => {
    videoView.label = label;
  });
  $("file").onchange = async ({ target }) => {
    await loadCorrections(target.files[0]);
    target.value = "";
    render();
  };
  $("class-form").onsubmit = submitClass;
  $("list").onscroll = renderImageList;
  addEventListener("click", ({ target, detail }) => {
    if (detail) target.closest("button")?.blur(); // Or Enter would press it again.
    if (!target.closest("select, input, canvas")) render();
  });
  addEventListener("beforeunload", (event) => {
    if (backend.countUnsaved()) event.preventDefault();
  });
}

function showFirstDialog() {
  const askForClass = () => data.classes.length || showClassDialog();
  if (readStorage("helpSeen").length) return askForClass();
  $("help").showModal();
  $("help").addEventListener(
    "close",
    () => {
      writeStorage("helpSeen", true);
      askForClass();
    },
    { once: true },
  );
}

async function startPage() {
  listFileEntries(data.corrections).forEach(mergeEntry);
  await backend.start();
  $("status-filter").append(...Object.keys(STATUS_FILTERS).map((status) => html("option", {}, status)));
  bindCommands();
  bindInputs();
  bindPointerEvents();
  resizeViewport();
  new ResizeObserver(() => {
    resizeViewport();
    render();
  }).observe($("viewer"));

  const position = readStorage("position")[0]?.[1] ?? {};
  const { status, label } = position.filters ?? {};
  if (status in STATUS_FILTERS && (!label || findClass(label))) Object.assign(filters, position.filters);
  applyFilters(imagesByName.get(position.image));
  render();
  showFirstDialog();
  document.body.ariaBusy = "false";
}

startPage();

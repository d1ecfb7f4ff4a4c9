// Every action, by the name that buttons give in `data-command`. Buttons, keys and the key list all come from here.

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM_STEP = 1.5;

const getView = () => document.body.dataset.view;
const getStep = (event) => (event.shiftKey ? -1 : 1);
const hasSelection = () => Boolean(getSelection());
const hasVideoView = () => data.videos.length > 0 || data.classes.some(({ clusters }) => clusters.length);
const getNextLabel = (label, step) =>
  data.classes.at((data.classes.indexOf(findClass(label)) + step) % data.classes.length).name;

function setView(view) {
  if (view === getView()) return;
  document.body.dataset.view = view;
  if (view === "crops") loadCropPage();
  resizeViewport();
}

function decideSelection(state) {
  setAnnotationState(getSelection(), state);
  revealSelection();
}

const createToolCommand = (tool, key, help) => ({
  keys: [key],
  help,
  run: () => {
    editor.tool = tool;
  },
  isPressed: () => editor.tool === tool,
});
const createToggleCommand = (field, key, help, fields) => ({
  keys: [key],
  help,
  run: () => {
    editor[field] = !editor[field];
  },
  isPressed: () => editor[field],
  ...fields,
});
const createViewCommand = (view, fields) => ({
  run: () => setView(view),
  isPressed: () => getView() === view,
  ...fields,
});
const createDrawerCommand = (drawer) => ({
  run: () => {
    document.body.dataset.drawer = document.body.dataset.drawer === drawer ? "" : drawer;
  },
  isPressed: () => document.body.dataset.drawer === drawer,
});

// By view. `run` gets the event and the key. `isVisible`, `isEnabled` and `isPressed` are optional.
const COMMANDS = {
  images: {
    finishImage: {
      keys: ["Enter"],
      help: "Accept every box, and go to the next image",
      run: finishImage,
      isEnabled: () => data.classes.length > 0,
    },
    showNextImage: { keys: ["j"], help: "Next image", run: () => stepImage(1) },
    showPreviousImage: { keys: ["k"], help: "Previous image", run: () => stepImage(-1) },
    selectNextBox: { keys: [" "], help: "Next box (Shift: previous)", run: (event) => selectNextBox(getStep(event)) },
    clearSelection: {
      keys: ["Escape"],
      help: "Select nothing",
      run: () => {
        editor.selection = null;
      },
    },
    acceptBox: { keys: ["a"], help: "Accept the box", run: () => decideSelection("checked"), isEnabled: hasSelection },
    rejectBox: {
      keys: ["x", "Delete", "Backspace"],
      help: "Reject or delete the box",
      run: () => decideSelection("rejected"),
      isEnabled: hasSelection,
    },
    nudgeBox: {
      keys: Object.keys(ARROW_DIRECTIONS),
      keyLabel: "Arrows",
      help: "Move the box (Shift, Alt: one corner)",
      run: (event, key) =>
        nudgeSelection(
          ARROW_DIRECTIONS[key],
          event.shiftKey ? [2, 3] : event.altKey ? [0, 1] : ALL_EDGES,
          event.repeat,
        ),
      isEnabled: hasSelection,
    },
    addCenteredBox: { keys: ["n"], help: "New box", run: addCenteredBox },
    cycleClass: {
      keys: ["c"],
      help: "Next class for the box",
      run: (event) => cycleSelectionClass(getStep(event)),
      isEnabled: hasSelection,
    },
    setActiveClass: {
      keys: [..."123456789"],
      keyLabel: "1–9",
      help: "Class of new boxes",
      run: (event, key) => {
        editor.activeLabel = data.classes[key - 1]?.name ?? editor.activeLabel;
      },
    },
    cycleExtent: {
      keys: ["e"],
      help: "Next extent of the clicked object",
      run: (event) => cycleExtent(getStep(event)),
      isVisible: () => data.live,
      isEnabled: () => getExtentIndex() >= 0,
    },
    findSimilar: {
      keys: ["f"],
      help: "Find more like the box",
      run: findSimilar,
      isVisible: () => data.live,
      isEnabled: hasSelection,
    },
    showNewerBoxes: {
      keys: ["g"],
      help: "Show the model's newer boxes",
      run: () => applyNewerBoxes(editor.image),
      isVisible: () => data.live,
      isEnabled: hasNewerBoxes,
    },
    useSelectTool: createToolCommand("select", "q", "Select tool: select and move boxes, and add them elsewhere"),
    useAddTool: createToolCommand("add", "w", "Add tool: add boxes even on top of others (or hold Shift)"),
    useEraseTool: createToolCommand("erase", "d", "Erase tool: a click rejects a box"),
    usePanTool: createToolCommand("pan", "p", "Pan tool"),
    zoomIn: { keys: ["+", "="], help: "Zoom in", run: () => zoomBy(ZOOM_STEP) },
    zoomOut: { keys: ["-"], help: "Zoom out", run: () => zoomBy(1 / ZOOM_STEP) },
    fitImage: { keys: ["0"], help: "Fit the image", run: fitImage },
    zoomToBox: {
      keys: ["z"],
      help: "Zoom to the box, or back",
      run: () => (viewport.isFitted && hasSelection() ? zoomToBox(getSelection().box) : fitImage()),
    },
    toggleBoxes: createToggleCommand("showsBoxes", "b", "Hide the boxes", { isPressed: () => !editor.showsBoxes }),
    toggleRejected: createToggleCommand("showsRejected", "t", "Show the rejected boxes"),
    toggleHeatmap: createToggleCommand("showsHeatmap", "h", "Show the videos' votes", {
      isEnabled: () => editor.image.heatmaps.length > 0,
    }),
    toggleRegions: createToggleCommand("showsRegions", "m", "Show the mined regions", {
      isEnabled: () => editor.image.regions.length > 0,
    }),
    resetImage: {
      keys: ["r"],
      help: "Withdraw all decisions on the image",
      run: () => commitAnnotations([], { complete: false }),
      isEnabled: () => getImageState(editor.image).isEdited,
    },
  },
  crops: {
    rejectMarkedCrops: {
      keys: ["Enter"],
      help: "Reject the marked crops, accept the others",
      run: () => decideCrops("rejected", "checked"),
      isEnabled: () => cropGrid.page.length > 0,
    },
    acceptMarkedCrops: {
      keys: ["x"],
      help: "Accept the marked crops, reject the others",
      run: () => decideCrops("checked", "rejected"),
      isEnabled: () => cropGrid.page.length > 0,
    },
    skipCrops: {
      keys: ["j"],
      help: "Skip these crops",
      run: () => loadCropPage(cropGrid.label, cropGrid.offset + CROPS_PER_PAGE),
    },
    moveCropFocus: {
      keys: Object.keys(ARROW_DIRECTIONS),
      keyLabel: "Arrows",
      help: "Go to a crop (Space marks it)",
      run: (event, key) => moveCropFocus(ARROW_DIRECTIONS[key]),
    },
    cycleCropClass: {
      keys: ["c"],
      help: "Next class",
      run: (event) => loadCropPage(getNextLabel(cropGrid.label, getStep(event))),
    },
  },
  videos: {
    showNextVideo: { keys: ["j"], help: "Next video", run: () => stepVideo(1) },
    showPreviousVideo: { keys: ["k"], help: "Previous video", run: () => stepVideo(-1) },
    rejectVideo: {
      keys: ["x", "Delete", "Backspace"],
      help: "Reject the video",
      run: () => setVideoRejected(getSelectedVideo(), true),
    },
    restoreVideo: { keys: ["a"], help: "Restore the video", run: () => setVideoRejected(getSelectedVideo(), false) },
    cycleVideoClass: {
      keys: ["c"],
      help: "Next class",
      run: (event) => {
        videoView.label = getNextLabel(videoView.label, getStep(event));
      },
    },
  },
  everywhere: {
    undo: { keys: ["u", "Control+z"], help: "Undo", run: undoStep, isEnabled: () => undoStack.length > 0 },
    redo: {
      keys: ["y", "Control+y", "Control+Shift+z"],
      help: "Redo",
      run: redoStep,
      isEnabled: () => redoStack.length > 0,
    },
    save: { keys: ["s", "Control+s"], help: "Download the decisions", run: () => backend.save() },
    load: { run: () => $("file").click(), isVisible: () => !data.live },
    showImages: createViewCommand("images", { keys: ["i"], help: "Images" }),
    showCrops: createViewCommand("crops", { keys: ["o"], help: "Crops", isEnabled: () => data.classes.length > 0 }),
    showVideos: createViewCommand("videos", {
      keys: ["v"],
      help: "Videos, or back",
      isVisible: hasVideoView,
      run: (event, key) => setView(key && getView() === "videos" ? "images" : "videos"),
    }),
    showHelp: { keys: ["?"], help: "Help", run: () => $("help").showModal() },
    showClassDialog: { run: showClassDialog, isVisible: () => Boolean(data.canAddClasses) },
    toggleQueue: createDrawerCommand("queue"),
    toggleDetails: createDrawerCommand("details"),
  },
};

const findCommand = (name) => COMMANDS[getView()][name] ?? COMMANDS.everywhere[name];
const isCommandVisible = (command) => command.isVisible?.() ?? true;
const formatKey = ({ keys: [key], keyLabel }) =>
  keyLabel ?? (key === " " ? "Space" : key.length > 1 ? key : key.toUpperCase());

function isCommandEnabled(command) {
  const lacksImage = !editor.image && Object.values(COMMANDS.images).includes(command);
  return !lacksImage && isCommandVisible(command) && (command.isEnabled?.() ?? true);
}

function handleKeyDown(event) {
  const { target } = event;
  if (document.querySelector("dialog[open]") || pointer.gesture) return;
  if (target.matches("input, select")) {
    if (["Enter", "Escape"].includes(event.key) && (target.matches("input") || event.key === "Escape")) target.blur();
    return;
  }
  // A button that was reached with Tab keeps its own keys, except that Enter submits the crop grid.
  if (target.matches("button") && (event.key === " " || (event.key === "Enter" && !target.closest("#crops")))) return;
  const plainKey = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const key = event.ctrlKey || event.metaKey ? `Control+${event.shiftKey ? "Shift+" : ""}${plainKey}` : plainKey;
  const command = Object.values({ ...COMMANDS[getView()], ...COMMANDS.everywhere }).find(({ keys }) =>
    keys?.includes(key),
  );
  if (!command || (event.altKey && !(key in ARROW_DIRECTIONS))) return;
  event.preventDefault();
  // A held key would decide on images and crops that nobody has seen.
  const decidesMany = key === "Enter" || command === COMMANDS.crops.acceptMarkedCrops;
  if (!isCommandEnabled(command) || (event.repeat && decidesMany)) return;
  command.run(event, key);
  render();
}

const commandButtons = [...document.querySelectorAll("[data-command]")];

function bindCommands() {
  const commands = Object.assign({}, ...Object.values(COMMANDS));
  for (const button of commandButtons) {
    const command = commands[button.dataset.command];
    button.onclick = (event) => void command.run(event);
    if (command.keys) button.title = `${command.help} (${formatKey(command)})`;
    if (command.keys && button.matches(".toolbar > *, #newer-boxes"))
      button.append(html("kbd", {}, formatKey(command)));
  }
  $("key-list").append(
    ...Object.entries(COMMANDS).flatMap(([view, group]) => [
      html("h3", {}, view),
      ...Object.values(group)
        .filter((command) => command.keys && isCommandVisible(command))
        .map((command) => html("p", {}, html("kbd", {}, formatKey(command)), command.help)),
    ]),
  );
  addEventListener("keydown", handleKeyDown);
}

function renderCommandButtons() {
  for (const button of commandButtons) {
    const command = findCommand(button.dataset.command);
    if (!command) continue; // It belongs to a hidden view.
    button.toggleAttribute("hidden", !isCommandVisible(command));
    button.toggleAttribute("disabled", !isCommandEnabled(command));
    if (command.isPressed) button.ariaPressed = String(command.isPressed());
  }
}

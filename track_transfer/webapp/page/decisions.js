// The user's decisions and the undo history. An entry is [kind, name, decision], as in corrections.json.

// The keys of corrections.json.
const IMAGE_KIND = "photos";
const VIDEO_KIND = "clips";
const NO_DECISION = Object.freeze({});
const entries = new Map();
const undoStack = [];
const redoStack = [];
// The names of the files whose decision has changed since the last render.
const changedNames = new Set();
let decisionVersion = 0;

// Two files of one name and different content each keep their own decision.
const getEntryKey = ([kind, name, { digest }]) => `${kind}/${digest}/${name}`;
const getDecision = (kind, subject) => entries.get(getEntryKey([kind, subject.name, subject]))?.[2] ?? NO_DECISION;
const isVideoRejected = (video) => Boolean(getDecision(VIDEO_KIND, video).rejected);

function setEntry(entry) {
  entries.set(getEntryKey(entry), entry);
  changedNames.add(entry[1]);
  decisionVersion += 1;
}

/** Keeps the later of two decisions on one file. Returns whether that is `entry`. */
function mergeEntry(entry) {
  const isLater = entry[2].time > (entries.get(getEntryKey(entry))?.[2].time ?? -1);
  if (isLater) setEntry(entry);
  return isLater;
}

function recordDecision(kind, { name, digest }, fields) {
  const previous = getDecision(kind, { name, digest });
  // Later than the decision that it replaces, even if that came from a computer whose clock is ahead.
  const time = Math.max(Date.now(), backend.minTime, (previous.time ?? 0) + 1);
  const entry = [kind, name, { ...fields, digest, time }];
  setEntry(entry);
  backend.writeEntry(entry, previous);
}

/** A three-way merge: `current` with the change from `before` to `after`. Another tab's changes to it are kept. */
function applyChange(kind, before, after, current) {
  if (kind === VIDEO_KIND) return { rejected: Boolean(after.rejected) };
  const subtract = (annotations = [], others = []) => annotations.filter((a) => !others.some((b) => isSameBox(a, b)));
  const mergeBoxes = (state) => {
    const kept = subtract(current[state], subtract(before[state], after[state]));
    return [...kept, ...subtract(subtract(after[state], before[state]), kept)];
  };
  const getCompletion = ({ complete = false, complete_classes = [] }) => ({ complete, complete_classes });
  const keepsCompletion = JSON.stringify(getCompletion(before)) === JSON.stringify(getCompletion(after));
  const completion = getCompletion(keepsCompletion ? current : after);
  const tags = after.tags ?? current.tags ?? [];
  return { ...completion, tags, checked: mergeBoxes("checked"), rejected: mergeBoxes("rejected") };
}

/**
 * Records `changes`, each [kind, subject, fields], as one undo step. `onUndo` and `onRedo` restore the view.
 * With `extendsLastStep`, as for the repeats of a held key, they join the previous step.
 */
function commitChanges(changes, { onUndo, onRedo, extendsLastStep = false }) {
  const records = changes.map(([kind, subject, after]) => ({
    kind,
    subject,
    before: getDecision(kind, subject),
    after,
  }));
  for (const change of changes) recordDecision(...change);
  const previous = extendsLastStep ? undoStack.pop() : null;
  undoStack.push({ records: [...(previous?.records ?? []), ...records], onUndo: previous?.onUndo ?? onUndo, onRedo });
  redoStack.length = 0;
}

function replayChange(kind, subject, before, after) {
  recordDecision(kind, subject, applyChange(kind, before, after, getDecision(kind, subject)));
}

function undoStep() {
  const step = undoStack.pop();
  for (const { kind, subject, before, after } of step.records.toReversed()) replayChange(kind, subject, after, before);
  redoStack.push(step);
  step.onUndo();
}

function redoStep() {
  const step = redoStack.pop();
  for (const { kind, subject, before, after } of step.records) replayChange(kind, subject, before, after);
  undoStack.push(step);
  step.onRedo();
}
